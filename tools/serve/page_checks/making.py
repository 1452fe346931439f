"""Making songs: playing them, the line, progress, and what the form refuses."""

import re
import signal
import wave

from selenium.webdriver import Keys

from .page import Page, card
from .server import until

MARKUP = "<b>loud</b> <img src=x onerror=alert(1)>"


def check_a_song_plays_seeks_and_downloads(page: Page) -> None:
    page.open()
    assert not page.run("return isSecureContext")
    page.click("#examples button")
    page.sees("#tokens", " of 5,000 tokens")
    page.fill(title="Paper Boats", takes=2, seed=7, duration="0:06")
    page.click(".presets label")
    job = page.make()
    page.hear(job, 1, 0.2)
    second = f"{card(job)} .take:nth-child(2)"
    page.point(second, 0.5)
    page.run(
        "document.querySelector('audio').addEventListener('playing', (it) => (window.began = it.target.currentTime))"
    )
    page.press(Keys.SPACE)
    page.hear(job, 2, 3.1)
    assert page.run("return began") > 2.8, "a click on the waveform seeks"
    file = page.download(f"{second} .download")
    assert file.name.startswith("paper-boats-take2-draft-")
    with wave.open(str(file)) as song:
        assert abs(song.getnframes() / song.getframerate() - 6) < 0.05
    assert page.download(f"{second} .recipe").read_bytes() == page.server.send("GET", f"jobs/{job}/takes/2/recipe")
    row = "const it = arguments[0]; return it.getContext('2d').getImageData(0, it.height / 4, it.width, 1).data"
    until(lambda: page.run(f"{row}.some(Boolean)", page.one("canvas")), "the waveform to be drawn")


def check_progress_is_one_honest_bar_and_a_stall_shows(page: Page) -> None:
    page.open()
    page.write_a_song(duration="")
    page.click("#advanced summary")
    page.fill(min_duration="5:00", steps=30, hop_frames=50)
    job = page.make("running")
    assert "left" not in page.sees(f"{card(job)} .progress", "composed"), "nothing bounds this song"
    assert len(page.all("progress")) == 1
    page.hear(job)
    page.server.process.send_signal(signal.SIGSTOP)
    page.run("document.querySelector('audio').playbackRate = 4")
    until(lambda: page.player("currentTime") > 1 and page.texts(".stall") == ["Waiting for more music…"], "a stall")
    page.server.process.send_signal(signal.SIGCONT)
    page.gone("#outage")
    page.click(f"{card(job)} .cancel")
    page.one(f"{card(job)}[data-status=cancelled]")
    assert page.player("paused")

    page.fill(min_duration="", duration="5:00", steps=100)
    job = page.make("running")
    progress = page.sees(f"{card(job)} .progress", "left")
    assert re.fullmatch(r"\d:\d\d of (up to 5:00\sup to|\d:\d\d\sabout) \d+:\d\d left", progress), progress


def check_songs_have_a_place_in_line_and_each_plays_in_turn(page: Page) -> None:
    page.open()
    page.write_a_song()
    busy = page.server.occupy()
    first, second, third = [page.make("queued") for _ in range(3)]
    assert page.texts("[data-status=queued] .status") == ["3rd in line", "2nd in line", "Next in line"]
    page.click(f"{card(first)} .cancel")
    page.sees(f"{card(third)} .status", "2nd in line")
    page.run(
        "const it = document.querySelector('audio'); window.ends = []; it.addEventListener('ended', () => ends.push(it.currentSrc), true)"
    )
    page.server.cancel(busy)
    until(lambda: page.run("return ends.length") == 2, "both songs to play to their ends")
    assert [address.split("/")[-4] for address in page.run("return ends")] == [second, third]


def check_a_double_click_acts_once(page: Page) -> None:
    page.open()
    page.write_a_song()
    page.server.occupy()

    def click_twice(selector: str) -> None:
        button = page.reach(selector)
        box = page.run("return arguments[0].getBoundingClientRect().toJSON()", button)
        page.mouse().double_click(button).perform()
        # A slower hand's second click comes after the server's answer, on whatever is there by then.
        page.gone("[aria-busy=true]")
        late = "new MouseEvent('click', {detail: 2, bubbles: true, cancelable: true})"
        page.run(f"document.elementFromPoint(...arguments).dispatchEvent({late})", box["x"] + 9, box["y"] + 9)

    click_twice("#make")
    job = page.new_job(1)
    page.gone("#song[aria-busy=true]")
    assert len(page.server.jobs()) == 2
    place = page.reach(f"{card(job)} .cancel").rect
    click_twice(f"{card(job)} .cancel")
    page.one(f"{card(job)}[data-status=cancelled]")
    page.press(Keys.ENTER)
    assert not page.all("#question") and page.one(f"{card(job)} .delete").rect["y"] > place["y"] + place["height"]
    click_twice(f"{card(job)} .retry")
    page.new_job(2)
    page.gone(".retry[aria-busy=true]")
    assert [it["status"] for it in page.server.jobs()] == ["queued", "cancelled", "running"]


def check_folded_settings_show_and_at_least_cannot_override_length(page: Page) -> None:
    page.open()
    page.fill(caption="Slow folk", lyrics="la", duration="0:01")
    page.click("#advanced summary")
    page.fill(steps=2, min_duration="0:30")
    page.click("#advanced summary")
    page.sees("#advanced summary", "At least 0:30 · Steps 2")
    page.sees("#custom", "custom, 2 steps")
    page.sees("#clash", "“Length” cuts the song at 0:01")
    page.submit()
    page.sees("#problem", "“At least” is 0:30")
    assert not page.server.jobs()
    page.fill(min_duration="")
    assert not page.all("#problem, #clash")
    facts = page.sees(f"{card(page.make())} .facts", "custom, 2 steps")
    assert "standard quality" not in facts
    page.click("#custom button")
    assert page.values("steps") == [""] and not page.all("#custom")


def check_errors_are_plain_and_go_when_untrue(page: Page) -> None:
    page.server.model = ["--demo"]
    page.server.restart("--queue", "1")
    page.open()
    page.sees("#sync-hint", "cannot sync")
    page.one("#lyrics").send_keys(Keys.CONTROL, Keys.ENTER)
    page.sees("#problem", "Describe the music")
    page.write_a_song(duration="1:5")
    assert not page.all("#problem")
    page.submit()
    page.sees("#problem", "“Length” must be a time")
    # This one only the server knows.
    page.fill(duration="0.01")
    page.submit()
    assert page.sees("#problem", "0.01") == "“Length” is 0.01; give a value from 0.04 to 360."
    page.fill(duration=1)
    page.server.occupy()
    waiting = page.server.submit()
    # Late news that the line has moved would clear the error.
    page.one(f"{card(waiting)}[data-status=queued]")
    page.submit()
    page.sees("#problem", "Too many songs are waiting")
    page.server.cancel(waiting)
    page.gone("#problem")


def check_on_a_phone_an_error_is_in_view_by_its_field(page: Page) -> None:
    page.open()
    with page.sized(360, 640):
        page.submit()
        page.sees_error_by("#problem", "#caption")
        page.write_a_song(duration="0.01")
        page.submit()
        page.sees_error_by("#problem", "[name=duration]")
        page.fill(duration=1)
        page.click("#advanced summary")
        page.fill(top_k=-1)
        page.click("#advanced summary")
        page.submit()
        page.sees_error_by("#problem", "[name=top_k]")
        page.photograph("error-360")


def check_markup_stays_text(page: Page) -> None:
    page.server.write_adapter("<i>warm")
    job = page.server.song(title=MARKUP, artist=MARKUP, caption=MARKUP, lyrics=MARKUP, lrc=True, lora=["<i>warm"])
    page.open()
    page.click(f"{card(job)} .play")
    page.sees(".synced", "loud")
    page.click(f"{card(job)} summary")
    assert page.texts(".job h3, .caption, .lyrics") == [MARKUP] * 3
    page.click(".continue")
    page.sees("#source", MARKUP)
    page.click(".compare")
    page.sees("#compare", MARKUP)
    page.click(".delete")
    page.sees("#undo", MARKUP)
    page.click("#trash")
    page.click(".destroy")
    page.sees("#question", MARKUP)
    assert not page.run("return document.querySelector('b, i, img[src=x]')")
