#!/usr/bin/env python3
"""Takes the README's picture of the page, with the demo model. Usage: photograph_page.py PROGRAMS_FOLDER OUT.png"""

import sys
import tempfile
from pathlib import Path

from page_checks.browsers import chromium
from page_checks.page import Page, card
from page_checks.server import Server, make_package

CAPTION = "Slow indie folk in a major key, 74 BPM. Fingerpicked guitar, upright bass, a warm female voice up close."
LYRICS = """[verse]
Paper boats along the gutter
Carry off the afternoon
[chorus]
Leave the porch light on for me
I am only one street from the sea"""


def pose(page: Page) -> None:
    server = page.server
    song = {"title": "Paper Boats", "caption": CAPTION, "lyrics": LYRICS, "duration": None, "lrc": True}
    draft = server.song(**song)
    final = server.song(**song, seed=None, preset="standard", replay={"job": draft})
    server.send("PATCH", f"jobs/{final}/takes/1", {"favourite": True})
    page.open()
    page.point(card(final), 0.45, 0.7)
    page.click(f"{card(final)} .replace")
    page.one("#source")
    making = server.submit(
        title="Last Tram", caption="Fast synth-pop, minor", duration=20, min_duration=20, preset="standard"
    )
    page.sees(f"{card(making)} .amount", "0:08")
    page.click(f"{card(final)} .play")
    page.hear(final, past=page.player("currentTime") + 0.5)
    page.one(".synced [aria-current]")
    page.run("document.activeElement.blur(); scrollTo(0, 0)")


def main() -> None:
    programs, out = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        make_package(programs, scratch / "package")
        with Server(programs, scratch / "package", scratch / "server") as server, chromium(scratch) as browser:
            dark = [{"name": "prefers-color-scheme", "value": "dark"}]
            browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": dark})
            page = Page(browser, server, scratch, None)
            with page.sized(1360, 1040):
                pose(page)
                browser.save_screenshot(out)


if __name__ == "__main__":
    main()
