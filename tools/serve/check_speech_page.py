#!/usr/bin/env python3
"""Uses the speech page in headless Chromium. Needs `chromium` and `chromedriver` on PATH.

tools/serve/check_speech_page.py target/debug [--screenshot FILE]
"""

import argparse
import base64
import json
import shutil
import tempfile
import urllib.request
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from demo_server import KEY, demo_server
from page_checks.browsers import chromium
from selenium.webdriver import Keys
from selenium.webdriver.remote.webdriver import WebDriver
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

NEWEST = ".result:first-child"
MARKUP = "<img src=x onerror=alert(1)> Hello there."

# Notes each stretch that the page plays: when, for how long, how loud, and what its card said then.
LISTEN = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  const status = document.querySelector(".result").dataset.status;
  played.push({ when, status, seconds: this.buffer.duration, peak: Math.max(...this.buffer.getChannelData(0)) });
  window.context = this.context;
  start.call(this, when);
};
"""

RECORD = """
const context = new AudioContext(), tone = new OscillatorNode(context), sink = context.createMediaStreamDestination();
tone.connect(sink);
tone.start();
const recorder = new MediaRecorder(sink.stream, { mimeType: arguments[0] }), reader = new FileReader();
recorder.ondataavailable = (event) => reader.readAsDataURL(event.data);
reader.onload = () => arguments[1](reader.result);
recorder.start();
const poll = setInterval(() => context.currentTime > 0.7 && (clearInterval(poll), recorder.stop()), 20);
"""


class Page:
    def __init__(self, browser: WebDriver, url: str, folder: Path) -> None:
        self.browser, self.url, self.folder = browser, url, folder
        self.run: Callable[..., Any] = browser.execute_script

    def until(self, found: Callable[[], Any], what: str) -> Any:
        return WebDriverWait(self.browser, 60, 0.05).until(lambda _: found(), what)

    def all(self, selector: str) -> list[WebElement]:
        return self.browser.find_elements("css selector", selector)

    def one(self, selector: str) -> WebElement:
        return self.until(lambda: [element for element in self.all(selector) if element.is_displayed()], selector)[0]

    def fill(self, **fields: object) -> None:
        for name, value in fields.items():
            self.one(f"[name={name}]").clear()
            self.one(f"[name={name}]").send_keys(str(value))

    def speak(self, status: str) -> None:
        cards = len(self.all(".result"))
        self.one("#speak:enabled").click()
        self.until(lambda: len(self.all(".result")) > cards, "a new card")
        self.one(f"{NEWEST}[data-status={status}]")

    def download(self) -> bytes:
        link = self.one(f"{NEWEST} .download")
        link.click()
        path = self.folder / str(link.get_attribute("download"))
        return self.until(lambda: path.exists() and path.read_bytes(), "the download")

    def ask(self, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(
            urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {KEY}"})
        ) as reply:
            return reply.read()


def speaks_with_a_voice_and_a_tag(page: Page) -> None:
    voices = Select(page.one("[name=voice]"))
    assert voices.first_selected_option.text == "Ann"
    voices.select_by_value("nova")
    page.fill(text=MARKUP, seed=7, speed=1.5)
    page.one("#text").send_keys(Keys.LEFT * 3)
    page.one("#tags summary").click()
    page.one("#tags [aria-label=sfx] button").click()
    text = MARKUP.replace("there", "<|sfx:laughter|>there")
    assert (found := page.one("#text").get_property("value")) == text, found
    page.one("#text").send_keys(Keys.CONTROL, "z")
    assert page.one("#text").get_property("value") == MARKUP
    page.one("#text").send_keys(Keys.CONTROL, Keys.SHIFT, "z")

    page.speak("done")
    assert page.one(f"{NEWEST} h3").text == MARKUP and not page.all(".result img")
    wav = page.download()
    assert wav == page.ask("/v1/audio/speech", {"input": text, "voice": "nova", "seed": 7, "speed": 1.5})
    seconds = (len(wav) - 44) / 48_000
    assert abs(sum(part["seconds"] for part in page.run("return played")) - seconds) < 1e-3
    page.until(
        lambda: abs((page.run("return document.querySelector('audio').duration") or 0) - seconds) < 1e-3, "its file"
    )

    page.browser.refresh()
    page.one("#speak:enabled")
    assert [page.one(f"[name={name}]").get_property("value") for name in ["text", "voice", "seed"]] == [
        text,
        "nova",
        "7",
    ]


def plays_while_it_is_made_and_stops(page: Page) -> None:
    page.run(LISTEN)
    page.run("document.querySelector('#text').value = 'The keeper climbed the stairs and lit the lamp. '.repeat(600)")
    page.speak("running")
    page.until(lambda: page.run("return window.context?.currentTime > played[0]?.when + 0.2"), "sound")
    assert page.all(f"{NEWEST}[data-status=running]"), "it was whole before it was heard"
    played = page.run("return played")
    assert max(part["peak"] for part in played) > 0.1
    assert all(b["when"] >= a["when"] + a["seconds"] - 1e-6 for a, b in pairwise(played))
    page.one(f"{NEWEST} .halt").click()
    page.one(f"{NEWEST}[data-status=stopped] .download")
    page.until(lambda: page.run("return context.state") == "closed", "silence")
    page.until(lambda: b'm3_jobs_ended_total{status="cancelled"} 1' in page.ask("/metrics"), "the server to stop too")


def clones_what_the_browser_records(page: Page) -> None:
    Select(page.one("[name=voice]")).select_by_value("")
    for seed, kind in enumerate(["audio/webm", "audio/mp4"]):
        url = page.browser.execute_async_script(RECORD, kind)
        clip = page.folder / f"clip{seed}"
        clip.write_bytes(base64.b64decode(url.split(";base64,")[1]))
        page.one("[name=clip]").send_keys(str(clip))
        page.fill(text="Hello.", words="A tone.", seed=seed, speed=1)
        if seed == 0:
            assert not page.run("return document.querySelector('#speech').checkValidity()"), "it asks for consent"
            page.one("[name=consent]").click()
        page.speak("done")
        assert page.download() == page.ask(
            "/v1/audio/speech", {"input": "Hello.", "ref_audio": url, "ref_text": "A tone.", "seed": seed}
        )


def shows_refusals_and_keeps_the_notices_in_view(page: Page) -> None:
    cards = len(page.all(".result"))
    page.fill(text="<|emotion:glee|>Hello.")
    page.one("#speak:enabled").click()
    assert "no control tag <|emotion:glee|>" in page.one("#problem").text and len(page.all(".result")) == cards
    page.browser.set_window_size(390, 700)
    page.until(lambda: page.run("return innerHeight <= 700"), "the new size")
    page.run("scrollTo(0, document.body.scrollHeight)")
    assert all(words in page.one("#terms").text for words in ["not speech", "non-commercial", "explicit consent"])
    assert page.run("return scrollY > 0 && document.querySelector('#terms').getBoundingClientRect().top >= 0")
    assert page.run("return document.documentElement.scrollWidth <= innerWidth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--screenshot", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "voices").mkdir()
        shutil.copy(Path(__file__).parents[2] / "tests/higgs/clips/aac.m4a", folder / "voices/Ann.m4a")
        options = ["--demo", "--voices", str(folder / "voices"), "--songs", scratch]
        with demo_server(args.programs, options) as url, chromium(folder, bidi=True) as browser:
            page = Page(browser, url, folder)
            errors: list[object] = []
            browser.script.add_javascript_error_handler(errors.append)
            browser.get(url)
            page.one("#sign-in input").send_keys(KEY, Keys.ENTER)
            page.one("#speak:enabled")
            page.run(LISTEN)
            speaks_with_a_voice_and_a_tag(page)
            plays_while_it_is_made_and_stops(page)
            clones_what_the_browser_records(page)
            if args.screenshot:
                page.one("#tags summary").click()
                browser.save_screenshot(str(args.screenshot))
            shows_refusals_and_keeps_the_notices_in_view(page)
            assert not errors, errors
    print("The speech page works in Chromium")


if __name__ == "__main__":
    main()
