#!/usr/bin/env python3
"""Times the page in Chromium on a small library and on a large one. Usage: bench_library.py PROGRAMS_FOLDER"""

import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from page_checks.browsers import chromium
from page_checks.page import Page
from page_checks.server import Server, make_package, until

SIZES, RUNS = [20, 2000], 5
WORDS = ["rain", "été", "porch", "light", "gutter", "signal", "tram", "ночь", "paper", "boats", "carry", "street"]

WATCH = """{
window.longest = 0;
new PerformanceObserver((list) => (longest = Math.max(longest, ...list.getEntries().map((it) => it.duration))))
  .observe({ type: "longtask" });
new MutationObserver(() => (window.opened ??= document.querySelector(".job") && performance.now()))
  .observe(document, { childList: true, subtree: true });
}"""
# The only song with these words is the oldest, so all are read.
SEARCH = """
const [search, began, done] = [document.querySelector("#search"), performance.now(), arguments[0]];
search.value = '"number 0 of" ete';
search.dispatchEvent(new Event("input"));
setInterval(() => document.querySelectorAll(".job:not([hidden])").length === 1 && done(performance.now() - began), 2);
"""


def fill(server: Server, pattern: Path, songs: int) -> None:
    """Each song has 400 words of its own, and the files of the pattern."""
    record, words = json.loads((pattern / "job.json").read_text()), random.Random(1)
    shutil.rmtree(server.songs)
    for number in range(songs):
        folder = server.songs / f"{number:020x}"
        shutil.copytree(pattern, folder, copy_function=os.link, ignore=shutil.ignore_patterns("job.json"))
        record["request"] |= {"title": f"Number {number} of many", "lyrics": " ".join(words.choices(WORDS, k=400))}
        (folder / "job.json").write_text(json.dumps(record | {"song": folder.name}))


def measure(page: Page) -> list[float]:
    page.reload()
    opened = until(lambda: page.run("return window.opened"), "the first song")
    return [opened, page.browser.execute_async_script(SEARCH), page.run("return longest")]


def main() -> None:
    programs = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        make_package(programs, scratch / "package")
        with Server(programs, scratch / "package", scratch / "server") as server, chromium(scratch) as browser:
            page = Page(browser, server, scratch, None)
            pattern = shutil.copytree(server.songs / server.song(), scratch / "pattern")
            page.open()
            print(
                f"Medians of {RUNS}, in ms. A search begins 200 ms after the last key. A task under 50 ms counts as 0."
            )
            for songs in SIZES:
                server.stop()
                fill(server, pattern, songs)
                server.start()
                with page.preloading(WATCH):
                    opened, found, task = map(
                        statistics.median, zip(*(measure(page) for _ in range(RUNS)), strict=True)
                    )
                print(f"{songs:5} songs: opens in {opened:.0f}, finds in {found:.0f}, longest task {task:.0f}")


if __name__ == "__main__":
    main()
