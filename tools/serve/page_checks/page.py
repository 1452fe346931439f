"""What a user can do to the page, and see on it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selenium.common.exceptions import WebDriverException
from selenium.webdriver import ActionChains, Chrome, Keys
from selenium.webdriver.remote.webdriver import WebDriver
from selenium.webdriver.remote.webelement import WebElement

from .browsers import HOST
from .server import Server, until

# In the tab's storage, so that a reload does not forget them.
NOTE_FAILURES = """
const note = (what) => (sessionStorage.failures = `${sessionStorage.failures ?? ""}${what}\\n`);
addEventListener("error", (event) => note(`${event.message} in ${event.filename}:${event.lineno}`));
addEventListener("unhandledrejection", (event) => note(`${event.reason} ${event.reason?.stack}`));
addEventListener("securitypolicyviolation", (event) => note(`blocked ${event.blockedURI}`));
"""
# Enough to tell a page that did not load from one that did not connect, or that waits for an answer.
STATE = """return {
  address: location.href,
  connection: document.querySelector("#connection")?.textContent,
  dialog: document.querySelector("dialog[open]")?.id,
  unloaded: performance.getEntriesByType("resource")
    .filter((it) => it.name.endsWith(".js") && !it.responseStatus).map((it) => it.name),
  failures: sessionStorage.failures,
}"""
SHOWN = "[...document.querySelectorAll(arguments[0])].filter((it) => it.checkVisibility())"


def card(job: str) -> str:
    return f".job[data-id='{job}']"


class Page:
    def __init__(self, browser: WebDriver, server: Server, downloads: Path, screenshots: Path | None) -> None:
        self.browser, self.server, self.downloads, self.screenshots = browser, server, downloads, screenshots
        self.host = HOST

    def run(self, script: str, *arguments: object) -> Any:
        return self.browser.execute_script(script, *arguments)

    def visit(self) -> None:
        self.browser.get(f"http://{self.host}:{self.server.port}/")
        self.run(NOTE_FAILURES)

    def open(self) -> None:
        self.visit()
        self.one("#sign-in input").send_keys(self.server.key, Keys.ENTER)
        self.connected()

    def open_tab(self) -> str:
        self.browser.switch_to.new_window("tab")
        self.open()
        return self.browser.current_window_handle

    def reload(self) -> None:
        self.browser.refresh()
        self.run(NOTE_FAILURES)
        self.connected()

    def connected(self) -> None:
        # A phone does not show it.
        script = "return document.querySelector('#connection').textContent"
        until(lambda: "Running" in self.run(script), "a connection")

    def leave(self) -> None:
        """Closes all tabs but one, which it empties."""
        first, *others = self.browser.window_handles
        for tab in others:
            self.browser.switch_to.window(tab)
            self.browser.close()
        self.browser.switch_to.window(first)
        self.browser.get("about:blank")

    def assert_no_script_failed(self) -> None:
        assert not self.run("return sessionStorage.failures"), "a script failed"

    def complaints(self) -> str:
        with contextlib.suppress(WebDriverException):
            return f"The page says: {self.texts('.error, #outage')} {self.run(STATE)}"
        return ""

    def all(self, selector: str) -> list[WebElement]:
        """Those that are shown."""
        return self.run(f"return {SHOWN}", selector)

    def one(self, selector: str) -> WebElement:
        """Waits until it is shown."""
        return until(lambda: self.all(selector), selector)[0]

    def gone(self, selector: str) -> None:
        until(lambda: not self.all(selector), f"{selector} to go")

    def texts(self, selector: str) -> list[str]:
        return self.run(f"return {SHOWN}.map((it) => it.innerText)", selector)

    def sees(self, selector: str, words: str) -> str:
        return until(lambda: [text for text in self.texts(selector) if words in text], f"{words} in {selector}")[0]

    def reach(self, selector: str) -> WebElement:
        script = f"const [it] = {SHOWN}; it?.scrollIntoView({{block: 'center'}}); return it"
        return until(lambda: self.run(script, selector), selector)

    def click(self, selector: str) -> None:
        self.reach(selector).click()

    def mouse(self) -> ActionChains:
        return ActionChains(self.browser, duration=0)

    def press(self, *keys: str) -> None:
        self.mouse().send_keys(*keys).perform()

    def answer(self, value: str) -> None:
        # The page learns the answer from this event, which comes after the dialog has gone.
        script = "window.answered = false; arguments[0].addEventListener('close', () => (window.answered = true))"
        self.run(script, self.one("#question"))
        self.click(f"#question [value='{value}']")
        until(lambda: self.run("return window.answered"), "the question to close")

    def fill(self, form: str = "#song", **fields: object) -> None:
        for name, value in fields.items():
            control = self.reach(f"{form} [name={name}]")
            self.run("arguments[0].focus(); arguments[0].select()", control)
            self.press(str(value) or Keys.BACKSPACE)

    def choose(self, select: str, value: str) -> None:
        self.reach(select).find_element("css selector", f"[value='{value}']").click()

    def values(self, *names: str) -> list[Any]:
        script = "return arguments[0].map((name) => document.querySelector('main form').elements[name].value)"
        return self.run(script, names)

    def write_a_song(self, **fields: object) -> None:
        self.fill("#song", **{"caption": "Slow folk", "lyrics": "la", "duration": 1, **fields})
        self.click(".presets label")

    def submit(self) -> None:
        self.gone("#song[aria-busy=true]")
        self.one("#make").send_keys(Keys.ENTER)

    def new_job(self, known: int) -> str:
        return until(lambda: jobs[0]["id"] if len(jobs := self.server.jobs()) > known else None, "a new job")

    def make(self, status: str = "done") -> str:
        known = len(self.server.jobs())
        self.submit()
        job = self.new_job(known)
        self.one(f"{card(job)}[data-status={status}]")
        # The job's events may overtake the answer to the form.
        self.gone("#song[aria-busy=true]")
        if status == "done":
            # Lyrics come later, and would move what is below them from under the next click.
            script, lines = "return document.querySelectorAll(arguments[0]).length", self.server.synced_lines(job)
            until(lambda: self.run(script, f"{card(job)} .synced li") == lines, "the synced lyrics")
        return job

    def point(self, take: str, start: float, end: float | None = None) -> None:
        """Clicks a take's waveform, or drags along it. Places are from 0 to 1."""
        wave = self.reach(f"{take} .wave")
        width = wave.size["width"]
        mouse = self.mouse().move_to_element_with_offset(wave, round((start - 0.5) * width), 0).click_and_hold()
        if end is not None:
            mouse.move_to_element_with_offset(wave, round((end - 0.5) * width), 0)
        mouse.release().perform()

    def player(self, name: str) -> Any:
        return self.run(f"return document.querySelector('audio').{name}")

    def hear(self, job: str, take: int = 1, past: float = 0) -> None:
        """Waits until the player has played the take beyond some time."""
        script = "const it = document.querySelector('audio'); return it.src.endsWith(arguments[0]) && it.played.length"
        script += " && it.currentTime > arguments[1]"
        until(lambda: self.run(script, f"{job}/takes/{take}/audio", past), f"take {take} to play")

    def download(self, selector: str) -> Path:
        for old in self.downloads.iterdir():
            old.unlink()
        self.click(selector)

        def whole() -> Path | None:
            files = list(self.downloads.iterdir())
            with contextlib.suppress(FileNotFoundError):
                if len(files) == 1 and files[0].suffix not in [".part", ".crdownload"] and files[0].stat().st_size:
                    return None if files[0].name.startswith(".") else files[0]
            return None

        return until(whole, "a download")

    def fail_fetches(self, part: str) -> None:
        """From now on, those with this in their address fail as on a bad network. With "", none does."""
        script = """
        const [part, own] = [arguments[0], (window.ownFetch ??= window.fetch.bind(window))];
        window.fetch = (path, ...rest) => part && path.includes(part) ? Promise.reject(new TypeError()) : own(path, ...rest);
        """
        self.run(script, part)

    @contextlib.contextmanager
    def preloading(self, script: str) -> Iterator[None]:
        """Runs a script ahead of the page's own."""
        with contextlib.ExitStack() as undo:
            if isinstance(self.browser, Chrome):
                added = self.browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": script})
                undo.callback(self.browser.execute_cdp_cmd, "Page.removeScriptToEvaluateOnNewDocument", added)
            else:
                undo.callback(self.browser.script.unpin, self.browser.script.pin(f"() => {script}"))
            yield

    def resize(self, width: int, height: int) -> None:
        size = {"width": width, "height": height}
        if isinstance(self.browser, Chrome):
            metrics = size | {"deviceScaleFactor": 0, "mobile": False}
            self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        else:
            self.browser.browsing_context.set_viewport(context=self.browser.current_window_handle, viewport=size)
        until(lambda: self.run("return [innerWidth, innerHeight]") == [width, height], "the new size")

    @contextlib.contextmanager
    def sized(self, width: int, height: int) -> Iterator[None]:
        self.resize(width, height)
        try:
            yield
        finally:
            self.resize(1360, 1000)

    def sees_error_by(self, message: str, control: str) -> None:
        """Both must be in the window, near each other, and under nothing else."""
        script = """
        const boxes = [...arguments].map((it) => it.getBoundingClientRect());
        const isOnTop = (it, { x, y, width, height }) => it.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        return [...arguments].every((it, index) => isOnTop(it, boxes[index])) && Math.abs(boxes[0].top - boxes[1].bottom) < 30;
        """
        until(lambda: self.run(script, self.one(message), self.one(control)), f"{message} to be by {control}")

    def photograph(self, name: str) -> None:
        if self.screenshots:
            self.browser.save_screenshot(self.screenshots / f"{name}-{self.browser.name}.png")

    def look(self, name: str) -> None:
        """On a desk and on a phone, nothing may stick out sideways."""
        for width, height in [(1360, 1000), (360, 2000)]:
            with self.sized(width, height):
                parts = "[document.documentElement, ...document.querySelectorAll('dialog[open], #song, .entry, .card')]"
                assert self.run(f"scrollTo(0, 0); return {parts}.every((it) => it.scrollWidth <= it.clientWidth)")
                if self.screenshots and isinstance(self.browser, Chrome):
                    for scheme in ["dark", "light"]:
                        features = [{"name": "prefers-color-scheme", "value": scheme}]
                        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
                        self.photograph(f"{name}-{width}-{scheme}")
                else:
                    self.photograph(f"{name}-{width}")
