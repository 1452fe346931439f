"""A song's versions: whose settings each has, how they are shown together, and comparing them."""

import base64
import math

from .editing import COVER, loudness, probe
from .page import Page, card
from .server import until

PICTURE = f"data:image/png;base64,{base64.b64encode(COVER.read_bytes()).decode()}"


def check_an_edit_has_its_own_song_s_file_and_names(page: Page) -> None:
    page.server.write_adapter("warm")
    first = page.server.song(
        title="A", artist="Ann", album="One", cover=PICTURE, format="flac", lora=["warm"], loudness=-20
    )
    bare = page.server.song()
    page.open()
    page.write_a_song(title="B")
    page.click("#file summary")
    page.choose("#song [name=format]", "mp3")
    page.fill(artist="Bob", album="Two")
    other = page.server.folder / "other.png"
    other.write_bytes(COVER.read_bytes() + b"other")
    page.one("#song [type=file]").send_keys(str(other))
    page.make()

    def made() -> list[object]:
        request = page.server.get(f"jobs/{page.make()}")["request"]
        return [request[name] or None for name in ["title", "artist", "album", "format", "cover"]]

    page.click(f"{card(first)} .replay")
    page.sees("#source", "This edit uses the adapter “warm”")
    page.look("inheriting")
    assert made() == ["A", "Ann", "One", "flac", True]
    assert page.server.send("GET", f"jobs/{page.server.jobs()[0]['id']}/cover") == COVER.read_bytes()
    assert page.values("title", "artist", "format") == ["B", "Bob", "mp3"] and not page.all("#adapters li")
    page.click(f"{card(bare)} .replay")
    assert "adapter" not in page.sees("#source", "Re-rendering")
    assert made() == [None, None, None, "wav", None]

    # What is taken out of an edit does not come back from its source.
    page.click(f"{card(first)} .replay")
    page.click("#adapters li button")
    page.click("#song .uncover")
    page.fill(artist="", loudness="")
    assert "adapter" not in page.sees("#source", "Re-rendering")
    assert made() == ["A", None, "One", "flac", None]
    recipe = page.server.recipe(page.server.jobs()[0]["id"])
    assert not recipe.get("adapters") and not recipe.get("loudness_lufs")


def check_an_export_has_its_own_take_s_names(page: Page) -> None:
    first, second = page.server.song(title="A"), page.server.song(title="B", album="Two")
    page.open()
    page.click(f"{card(first)} .export")
    page.choose("#export [name=format]", "flac")
    page.fill("#export", artist="Ann", album="One")
    page.one("#export [type=file]").send_keys(str(COVER))
    assert len(probe(page.download("#export .primary"))[0]) == 2
    page.click("#export .close")
    page.click(f"{card(second)} .export")
    [audio], tags = probe(page.download("#export .primary"))
    assert [audio["codec_name"], tags["title"], tags["album"], tags.get("artist")] == ["flac", "B", "Two", None]


def check_all_settings_of_an_edit_say_that_they_make_another_tune(page: Page) -> None:
    edit = page.server.edit(replace={"job": page.server.song()}, to=1, seed=3, **{"from": 0.4})
    page.open()
    page.click(f"{card(edit)} .reuse-all")
    page.sees("#question", "its settings alone make another tune")
    page.look("all-settings")
    page.answer("replay")
    page.sees("#make", "Re-render")
    assert page.server.recipe(page.make())["codes"] == page.server.recipe(edit)["codes"]
    page.click(f"{card(edit)} .reuse-all")
    page.answer("settings")
    until(lambda: page.values("caption") == ["Slow folk"], "the settings")


def check_versions_are_one_entry_and_say_what_changed(page: Page) -> None:
    draft = page.server.song(title="Tin Roof")
    other = page.server.song(title="Other")
    page.open()
    page.one(card(other))
    worded = page.server.edit(replace={"job": draft}, to=1, lyrics="[verse]\noh", preset="draft", **{"from": 0.4})
    final = page.server.edit(replay={"job": worded}, preset="standard")
    for _ in ["as they come", "when read again"]:
        page.sees(
            f"{card(final)} .origin", "Re-rendered from take 1 of “Tin Roof” · standard quality in place of draft"
        )
        page.sees(f"{card(worded)} .origin", "0:00.4 to 0:01 replaced in take 1 of “Tin Roof” · new words")
        assert page.texts(".entry:first-child .version") == ["Version 3", "Version 2", "Version 1"]
        assert page.texts(".entry:last-child h3") == ["Other"] and len(page.all(".entry")) == 2
        page.reload()
    page.one(f"{card(final)} .download")
    page.look("versions")
    page.server.send("DELETE", f"jobs/{worded}")
    page.server.restart()
    page.reload()
    page.sees(f"{card(final)} .origin", "a deleted song")
    assert page.texts(".entry:first-child .version") == ["Version 2", "Version 1"]


def check_a_draft_says_so(page: Page) -> None:
    draft = page.server.song(title="Tin Roof", duration=4, min_duration=4)
    final = page.server.edit(replay={"job": draft}, preset="standard")
    page.open()
    page.click(f"{card(draft)} .play")
    page.sees("#now-playing", "the draft “Tin Roof”")
    assert page.texts(".download") == ["Download", "Download draft"] and page.texts(".draft") == ["Draft"]
    assert page.all(f"{card(draft)} .draft") and "-draft-" in page.download(f"{card(draft)} .download").name
    for job in [draft, final]:
        page.click(f"{card(job)} .export")
        assert bool(page.all("#export .rough")) == (job == draft)
        page.click("#export .close")
    page.sees(f"{card(page.server.edit(replay={'job': draft}))} .download", "Download draft")


def check_two_takes_are_compared_in_place_at_equal_loudness(page: Page) -> None:
    loud = page.server.song(title="Tin Roof", duration=8, min_duration=8, steps=1, loudness=-16)
    quiet = page.server.edit(replay={"job": loud}, loudness=-25, format="mp3")
    gap = loudness(page.server.songs / quiet / "take_01.mp3") - loudness(page.server.songs / loud / "take_01.wav")
    page.open()
    page.run("document.querySelector('audio').defaultPlaybackRate = 0.25")
    page.point(card(loud), 0.5)
    page.click(f"{card(loud)} .compare")
    page.click(f"{card(quiet)} .compare")
    page.sees("#compare", "A is turned down")
    page.click(".side:first-child")
    page.hear(loud, past=4.05)
    assert abs(20 * math.log10(page.player("volume")) - gap) < 0.3
    page.run("document.querySelector('audio').onplaying = (it) => (window.began = it.target.currentTime)")
    for job, button in [(quiet, ".side:last-child"), (loud, f"{card(loud)} .play")]:
        before = page.player("currentTime")
        page.run("window.began = -1")
        page.click(button)
        page.hear(job, past=before)
        until(lambda: page.run("return began") >= 0, "it to sound")
        assert before - 0.05 < page.run("return began") < before + 1
        assert (page.player("volume") == 1) == (job == quiet)
    page.look("comparing")
    page.click("#compare .quiet")
    assert page.player("volume") == 1 and page.texts(".compare") == ["Compare"] * 2


def check_one_section_gets_new_words(page: Page) -> None:
    lyrics = "[verse]\none\n[chorus]\ntwo\n[verse]\nthree"
    job = page.server.song(lyrics=lyrics, duration=4, min_duration=4, lrc=True)
    chorus = page.server.get(f"jobs/{job}/takes/1/sections")["data"][1]
    page.open()
    page.click(".replace")
    page.choose("[name=section]", "verse:2")
    until(lambda: page.values("lyrics") == ["[verse]\nthree"], "the verse's words")
    page.fill(lyrics="mine")
    page.choose("[name=section]", "chorus:1")
    page.answer("")
    assert page.values("section", "lyrics") == ["verse:2", "mine"]
    page.choose("[name=section]", "chorus:1")
    page.answer("replace")
    until(lambda: page.values("section", "lyrics") == ["chorus:1", "[chorus]\ntwo"], "the chorus's words")
    page.fill(lyrics="new words")
    page.look("section")
    page.reload()
    request = page.server.get(f"jobs/{page.make()}")["request"]
    assert request["lyrics"] == lyrics.replace("two", "new words") and request["lrc"]
    assert all(abs(request[end] - chorus[end]) < 0.01 for end in ["from", "to"])
