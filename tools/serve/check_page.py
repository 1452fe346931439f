#!/usr/bin/env python3
"""Uses both pages in headless Chromium and Firefox, as their users would.

tools/serve/check_page.py target/debug [--browser firefox] [--screenshots DIR] [PART_OF_A_NAME ...]

It needs chromium, chromedriver, firefox, geckodriver and ffprobe on PATH.
"""

import argparse
import inspect
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from page_checks import connection, editing, library, making, speech, versions, writing
from page_checks.browsers import BROWSERS
from page_checks.page import Page
from page_checks.server import Server, make_package
from selenium.common.exceptions import WebDriverException

CHECKS: dict[str, Callable[[Page], None]] = {
    name.removeprefix("check_"): check
    for module in [making, editing, versions, writing, library, connection, speech]
    for name, check in inspect.getmembers(module, inspect.isfunction)
    if name.startswith("check_")
}


def failures_in(browser_name: str, names: list[str], args: argparse.Namespace, scratch: Path) -> int:
    downloads = scratch / browser_name
    downloads.mkdir()
    failures = 0
    with BROWSERS[browser_name](downloads) as browser:
        for name in names:
            began = time.monotonic()
            # Each has a server of its own, and so an origin whose storage is empty.
            with Server(args.programs, scratch / "package", scratch / f"{browser_name}-{name}") as server:
                page = Page(browser, server, downloads, args.screenshots)
                try:
                    CHECKS[name](page)
                    page.assert_no_script_failed()
                    outcome = "ok"
                except (AssertionError, WebDriverException):
                    failures += 1
                    outcome = f"FAILED\n{traceback.format_exc().partition('Stacktrace:')[0]}{page.complaints()}"
                    outcome += f"\nThe server says: {server.log.read_text()[-500:]}"
                    page.photograph(f"failed-{name}")
                page.leave()
            print(f"{browser_name}: {name} ({time.monotonic() - began:.0f} s) {outcome}", flush=True)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("names", nargs="*", help=f"parts of these: {', '.join(CHECKS)}")
    parser.add_argument("--browser", choices=BROWSERS)
    parser.add_argument("--screenshots", type=Path)
    args = parser.parse_intermixed_args()
    for part in args.names:
        if not any(part in name for name in CHECKS):
            parser.error(f"no check has {part} in its name")
    names = [name for name in CHECKS if any(part in name for part in args.names or [""])]
    browsers = [args.browser] if args.browser else list(BROWSERS)
    # Side by side, as much of a check's time is music playing.
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        make_package(args.programs, Path(scratch) / "package")
        failures = sum(threads.map(lambda browser: failures_in(browser, names, args, Path(scratch)), browsers))
    print(f"{len(names) * len(browsers) - failures} checks of the page passed, and {failures} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
