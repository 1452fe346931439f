#!/usr/bin/env python3
"""Uses the page in headless Chromium, as a musician would. Needs `chromium` and `chromedriver` on PATH.

tools/serve/check_page.py target/debug [--screenshots DIR]
"""

import argparse
import os
import shutil
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from demo_server import KEY, demo_server
from selenium.webdriver import ActionChains, Chrome, ChromeOptions, ChromeService, Keys
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.wait import WebDriverWait

MARKUP = "<b>loud</b> <img src=x onerror=alert(1)> <script>alert(2)</script> &amp;"
NEWEST = ".job:first-child"


def chromium(downloads: Path) -> Chrome:
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser and driver, "install chromium and chromedriver"
    options = ChromeOptions()
    options.binary_location = browser
    flags = "headless hide-scrollbars mute-audio disable-gpu disable-background-networking disable-component-update no-proxy-server"
    for flag in flags.split() + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    # The page must need no network.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument("--window-size=1360,1100")
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return Chrome(options, ChromeService(driver))


class Page:
    def __init__(self, browser: Chrome, downloads: Path, screenshots: Path | None) -> None:
        self.browser, self.downloads, self.screenshots = browser, downloads, screenshots

    def until(self, found: Callable[[], Any], what: str) -> Any:
        return WebDriverWait(self.browser, 60, 0.05).until(lambda _: found(), what)

    def all(self, selector: str) -> list[WebElement]:
        return self.browser.find_elements("css selector", selector)

    def one(self, selector: str) -> WebElement:
        """Waits until it is shown."""
        return self.until(lambda: [element for element in self.all(selector) if element.is_displayed()], selector)[0]

    def click(self, selector: str) -> None:
        element = self.one(selector)
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def fill(self, **fields: object) -> None:
        for name, value in fields.items():
            self.one(f"[name={name}]").clear()
            self.one(f"[name={name}]").send_keys(str(value))

    def make(self, status: str) -> None:
        """Submits the form from the keyboard, and waits for the new job."""
        jobs = len(self.all(".job"))
        self.one("#make").send_keys(Keys.ENTER)
        self.until(lambda: len(self.all(".job")) > jobs, "a new job")
        self.one(f"{NEWEST}[data-status={status}]")

    def player(self, name: str) -> Any:
        return self.browser.execute_script(f"return document.querySelector('audio').{name}")

    def hear(self, take: int, seconds: float) -> None:
        path = f"{self.one(NEWEST).get_attribute('data-id')}/takes/{take}/audio"
        self.until(
            lambda: self.player("src").endswith(path) and self.player("currentTime") > seconds, f"playing {path}"
        )

    def download(self, take: int) -> Path:
        before = set(self.downloads.glob("*.wav"))
        self.click(f"{NEWEST} .take:nth-child({take}) .download")
        return self.until(
            lambda: {path for path in set(self.downloads.glob("*.wav")) - before if path.stat().st_size}, "a download"
        ).pop()

    def look(self, name: str) -> None:
        """At each width and in each colour scheme, nothing may stick out sideways."""
        command = self.browser.execute_cdp_cmd
        for width, height in [(1360, 940), (375, 1900)]:
            size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            command("Emulation.setDeviceMetricsOverride", size)
            for scheme in ["light", "dark"]:
                command("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]})
                assert (
                    self.browser.execute_script("scrollTo(0, 0); return document.documentElement.scrollWidth") <= width
                )
                if self.screenshots:
                    self.browser.save_screenshot(self.screenshots / f"{name}-{width}-{scheme}.png")
        command("Emulation.clearDeviceMetricsOverride", {})


def likeness(*pieces: bytes) -> float:
    return np.corrcoef([np.frombuffer(piece, "<i2") for piece in pieces])[0, 1]


def make_play_and_download(page: Page) -> bytes:
    page.click("#examples button")
    page.until(lambda: " of 5,000 tokens" in page.one("#tokens").text, "a token count")
    page.fill(takes=2, seed=7)
    page.click(".presets label")
    page.make("done")
    page.hear(1, 0.3)

    page.click(f"{NEWEST} .take:nth-child(2) .wave")
    page.one(f"{NEWEST} .take:nth-child(2) .play").send_keys(Keys.SPACE)
    page.hear(2, 0)
    began = page.player("currentTime")
    page.hear(2, began + 0.3)
    with wave.open(str(page.download(2))) as song:
        seconds = song.getnframes() / song.getframerate()
    assert seconds > 5 and abs(seconds - page.player("duration")) < 0.01
    assert 0.4 * seconds < began, "a click on the waveform seeks"
    heights = (
        "const c = arguments[0]; return c.getContext('2d').getImageData(0, c.height / 4, c.width, 1).data.some(Boolean)"
    )
    assert page.browser.execute_script(heights, page.one("canvas")), "the waveform is drawn"
    page.click(".playing .play")
    return next(page.downloads.glob("*.wav")).read_bytes()


def render_again_and_continue(page: Page, second_take: bytes) -> None:
    page.click(f"{NEWEST} .take:nth-child(2) .replay")
    page.make("done")
    assert page.download(1).read_bytes() == second_take

    page.hear(1, 0.1)
    page.click(".playing .play")
    page.click(f"{NEWEST} .wave")
    page.click(f"{NEWEST} .continue")
    page.fill(takes=1, seed=21)
    page.click("#advanced summary")
    page.look("continuing")
    page.click("#advanced summary")
    page.make("done")
    continued = page.download(1).read_bytes()
    first_seconds = slice(100, 2 * 4 * 44100)
    assert continued != second_take and likeness(continued[first_seconds], second_take[first_seconds]) > 0.9
    page.click(f"{NEWEST} .delete")
    page.browser.switch_to.alert.accept()
    page.until(lambda: len(page.all(".job")) == 2, "the job to go")


def hear_while_rendering_and_cancel(page: Page) -> None:
    page.click("#examples button:nth-child(2)")
    page.click("#advanced summary")
    page.fill(min_duration=360, steps=100, hop_frames=100)
    page.click("#advanced summary")
    page.make("running")
    page.hear(1, 0.5)
    page.until(lambda: "left" in page.one(f"{NEWEST} .stages").text, "the time left")
    page.look("making")
    page.click(f"{NEWEST}[data-status=running] .cancel")
    page.one(f"{NEWEST}[data-status=cancelled]")
    assert page.player("paused")


def markup_stays_text(page: Page) -> None:
    page.click("#advanced summary")
    page.fill(min_duration="", steps=1, caption=MARKUP, lyrics=MARKUP)
    page.click("#sections button:nth-child(4)")
    ActionChains(page.browser).send_keys("la").perform()
    page.make("done")
    page.browser.refresh()
    page.click(f"{NEWEST} summary")
    assert page.one(f"{NEWEST} .lyrics").text == f"{MARKUP}\n[chorus]\nla" and page.one(f"{NEWEST} h3").text == MARKUP
    assert len(page.all(".job")) == 4 and not page.all("main b, main img, main script")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--screenshots", type=Path)
    args = parser.parse_args()
    with demo_server(args.programs) as url, tempfile.TemporaryDirectory() as folder, chromium(Path(folder)) as browser:
        page = Page(browser, Path(folder), args.screenshots)
        browser.get(url)
        page.one("[name=key]").send_keys(KEY, Keys.ENTER)
        page.one("[name=variant] option")
        assert "MiniMax-Music3" in page.one("h1").text
        page.look("empty")

        render_again_and_continue(page, make_play_and_download(page))
        hear_while_rendering_and_cancel(page)
        markup_stays_text(page)
        # The network's errors are expected: a 401 before the key, and the stream that the cancel broke off.
        errors = [
            entry for entry in browser.execute("getLog", {"type": "browser"})["value"] if entry["source"] != "network"
        ]
        assert not errors, errors
    print("The page makes, plays, downloads, re-renders, continues and cancels songs, and shows markup as text")


if __name__ == "__main__":
    main()
