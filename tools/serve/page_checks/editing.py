"""From a take to a finished song."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from selenium.webdriver import Keys

from .page import Page, card
from .server import until

COVER = Path(__file__).resolve().parents[3] / "tests/run/cover.png"


def probe(file: Path) -> tuple[Any, dict[str, str]]:
    """A file's streams and tags."""
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_format", str(file)]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return found["streams"], {name.lower(): value for name, value in found["format"]["tags"].items()}


def loudness(file: Path) -> float:
    command = ["ffmpeg", "-nostdin", "-i", str(file), "-vn", "-af", "ebur128", "-f", "null", "-"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return float(re.findall(r"I: +(\S+) LUFS", report)[-1])


def check_a_selected_span_is_replaced(page: Page) -> None:
    original = page.server.song(title="Tin Roof", duration=4, min_duration=4, takes=2)
    page.open()
    take = f"{card(original)} .take:nth-child(2)"
    page.point(take, 0.5, 0.25)
    page.sees(f"{take} .replace", "Replace 0:01 to 0:02")
    page.click(f"{take} .replace")
    page.sees("#source", "heard such seams on the real model")
    assert page.values("from", "to", "preset") == ["0:01", "0:02", "draft"]
    # The keyboard, the form and the waveform all move the one span.
    page.one(f"{take} input").send_keys(Keys.RIGHT, Keys.RIGHT, "o")
    assert page.values("to") == ["0:03"]
    page.fill(to="0.5")
    page.submit()
    page.sees("#problem", "“To” must be later than “From”")
    page.fill(to="2.4", takes=2, candidates=3, lyrics="new words", seed=40)
    page.sees(f"{take} .replace", "0:01 to 0:02.4")
    page.look("replacing")
    job = page.make()

    before, after = page.server.recipe(original, 2), page.server.recipe(job)
    changed = [step for step, (old, new) in enumerate(zip(before["codes"], after["codes"], strict=True)) if old != new]
    assert changed and changed[0] > 25 and changed[-1] <= 60 and after["lyrics"] == "new words"
    assert len(page.all(f"{card(job)} .take")) == 2
    page.sees(f"{card(job)} .notices", "unheard on the real model")
    page.sees(f"{card(job)} .origin", "0:01 to 0:02.4 replaced in take 2 of “Tin Roof”")
    assert not page.all("#source") and page.values("preset", "takes") == ["standard", "1"]


def check_continuing_adds_what_is_asked(page: Page) -> None:
    original = page.server.song(duration=4, min_duration=4)
    page.open()
    page.fill(duration=1)
    page.point(card(original), 0.25)
    page.click(".continue")
    page.one("#source")
    page.fill(extend="0:01")
    page.fill("#song", **{"from": "0:09"})
    page.submit()
    page.sees("#problem", "The take ends at 0:04")
    page.fill("#song", **{"from": 1})
    job = page.make()
    before, after = (page.server.recipe(it)["codes"] for it in [original, job])
    assert after[:26] == before[:26] and 50 <= len(after) <= 52

    # At a song's end, and with a Length left over that would add nothing.
    page.point(card(original), 0.99)
    page.click(f"{card(original)} .continue")
    page.one("#source")
    page.fill(extend=1)
    longer = page.server.recipe(page.make())["codes"]
    assert longer[: len(before)] == before and len(longer) >= len(before) + 24


def check_re_rendering_makes_a_final_with_its_own_name(page: Page) -> None:
    draft = page.server.song(steps=2, duration=1)
    page.open()
    page.write_a_song(lyrics="my next song")
    page.click(".replay")
    page.sees("#make", "Re-render")
    assert page.values("preset", "steps") == ["standard", ""] and not page.all("#copy")
    final = page.make()
    page.sees(f"{card(final)} .facts", "standard quality")
    recipe = page.server.recipe(final)
    assert recipe["codes"] == page.server.recipe(draft)["codes"] and recipe["settings"]["steps"] == 30
    assert page.download(f"{card(draft)} .download").name != page.download(f"{card(final)} .download").name
    assert page.values("lyrics", "preset") == ["my next song", "draft"]
    page.click(f"{card(final)} .replay")
    page.sees("#copy", "will sound the same")


def check_adapters_files_and_all_settings_again(page: Page) -> None:
    page.server.write_adapter("warm")
    page.open()
    page.write_a_song(title="雨", seed=2**64 - 9, duration=2)
    page.choose("#adapters select", "warm")
    page.press(Keys.END, Keys.BACKSPACE, "0.5", Keys.TAB, "0.25")
    page.click("#file summary")
    page.choose("#song [name=format]", "flac")
    page.choose("#song [name=sample_rate]", "48000")
    page.fill(loudness=-20, true_peak=-2, artist="Zoë", album="Ночь")
    page.one("#song [type=file]").send_keys(str(COVER))
    page.click("#advanced summary")
    page.fill(guidance=1.3, top_k=20, steps=3)
    page.look("settings")
    page.reload()
    job = page.make()
    [adapter] = page.server.recipe(job)["adapters"]
    assert (adapter["lm_strength"], adapter["dit_strength"]) == (0.5, 0.25)
    file = page.download(".download")
    (audio, picture), tags = probe(file)
    assert (audio["codec_name"], audio["sample_rate"], picture["codec_name"]) == ("flac", "48000", "png")
    assert [tags["title"], tags["artist"], tags["album"]] == ["雨", "Zoë", "Ночь"] and abs(loudness(file) + 20) < 0.5
    until(lambda: page.run("return document.querySelector('.cover').naturalWidth"), "the cover")

    page.run("localStorage.clear(); sessionStorage.removeItem('m3.draft')")
    page.reload()
    assert page.values("caption", "seed") == ["", ""]
    page.click(".reuse-all")
    page.sees("#file summary", "FLAC")
    again, first = (page.server.get(f"jobs/{it}")["request"] for it in [page.make(), job])
    assert again == first and first["seed"] == 2**64 - 9, (again, first)


def check_export_needs_no_model(page: Page) -> None:
    job = page.server.song(title="Tin Roof")
    page.open()
    page.click(".export")
    page.choose("#export [name=format]", "mp3")
    page.choose("#export [name=sample_rate]", "96000")
    page.click("#export .primary")
    page.sees("#export .error", "takes only these sample rates: 24000, 32000, 44100, 48000 Hz")
    page.choose("#export [name=sample_rate]", "48000")
    page.fill("#export", loudness=-18, artist="Zoë")
    page.one("#export [type=file]").send_keys(str(COVER))
    assert not page.all("#export .error")
    page.look("export")
    file = page.download("#export .primary")
    (audio, _cover), tags = probe(file)
    assert (file.suffix, audio["sample_rate"], tags["title"], tags["artist"]) == (".mp3", "48000", "Tin Roof", "Zoë")
    assert abs(loudness(file) + 18) < 0.5 and [it["id"] for it in page.server.jobs()] == [job]


def check_lyrics_follow_playback(page: Page) -> None:
    # From any other plain http address, Chromium asks before it keeps an LRC file.
    page.host = "127.0.0.1"
    page.open()
    page.sees("#sync-hint", "unverified")
    page.write_a_song(lyrics="one\ntwo\nthree", duration=3, seed=7)
    job = page.make()
    lrc = page.download(".lrc").read_text()
    times = [float(seconds) for seconds in re.findall(r"^\[00:([\d.]+)\]", lrc, re.MULTILINE)]
    assert len(times) == 3 and times == sorted(set(times)), lrc
    page.sees(".synced", "unverified")
    assert page.texts(".synced li") == ["one", "two", "three"]
    until(lambda: page.player("ended") and page.player("paused"), "the song to end")
    page.click(".synced li button")
    page.sees(".synced [aria-current]", "one")
    assert abs(page.player("currentTime") - times[0]) < 0.05
    page.click(f"{card(job)} .play")
    page.sees(".synced [aria-current]", "three")
    assert page.player("currentTime") > times[2] - 0.01

    # A song with no words is not refused for a box that is ticked by default.
    page.fill(lyrics="[solo]", duration=1)
    assert not page.all(f"{card(page.make())} .lrc")


def check_lyrics_seek_in_a_song_that_was_paused_as_it_was_made(page: Page) -> None:
    page.open()
    # Of two windows, so that the player gets a stream, in which it cannot seek.
    page.write_a_song(lyrics="one\ntwo\nthree", duration=9, seed=7)
    page.click("#advanced summary")
    page.fill(min_duration=9, steps=4)
    # So that it still plays when it is whole.
    page.run("document.querySelector('audio').defaultPlaybackRate = 0.25")
    job = page.make()
    page.click("#now-playing")
    page.click(".synced li:nth-child(2) button")
    page.sees(".synced [aria-current]", "two")
    place = page.player("currentTime")
    assert place > 0 and page.player("paused")
    page.click(".play")
    page.hear(job, past=place)
    assert page.player("played.start(0)") > place - 0.05
