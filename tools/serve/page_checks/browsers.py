"""Headless browsers that reach the test's server by a name, and so treat it as plain http on a LAN."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Firefox, FirefoxOptions, FirefoxService
from selenium.webdriver.remote.webdriver import WebDriver

# Each browser is told that this is 127.0.0.1. Unlike that address, it is no secure context.
HOST = "songs.test"


def program(name: str) -> str:
    path = shutil.which(name)
    assert path, f"install {name}"
    return path


def chromium(downloads: Path, bidi: bool = False) -> WebDriver:
    """BiDi runs as a script in a tab that gets every event, which makes a check dearer."""
    options = ChromeOptions()
    options.binary_location = program("chromium")
    flags = "headless hide-scrollbars mute-audio disable-gpu disable-background-networking disable-component-update"
    for flag in [*flags.split(), "no-proxy-server"] + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    # The page must need no network.
    options.add_argument(f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument("--window-size=1360,1100")
    preferences = {
        "download.default_directory": str(downloads),
        "profile.default_content_setting_values.automatic_downloads": 1,
    }
    options.add_experimental_option("prefs", preferences)
    options.enable_bidi = bidi
    return Chrome(options, ChromeService(program("chromedriver")))


def firefox(downloads: Path) -> WebDriver:
    options = FirefoxOptions()
    # A package may put a script on PATH, which geckodriver does not take for Firefox.
    launcher = Path(program("firefox"))
    beside = launcher.with_name("FirefoxApp") / "firefox"
    options.binary_location = str(beside if beside.exists() else launcher)
    for argument in ["--headless", "--width=1360", "--height=1100"]:
        options.add_argument(argument)
    preferences: dict[str, str | int | bool] = {
        "network.dns.localDomains": HOST,
        "network.proxy.type": 0,
        "dom.security.https_first": False,
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
        # Firefox plays nothing without a sound card, unless it has this stand-in.
        "media.cubeb.force_mock_context": True,
    }
    for name, value in preferences.items():
        options.set_preference(name, value)
    options.enable_bidi = True
    return Firefox(options, FirefoxService(program("geckodriver")))


BROWSERS: dict[str, Callable[[Path], WebDriver]] = {"chromium": chromium, "firefox": firefox}
