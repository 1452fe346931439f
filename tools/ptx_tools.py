"""What the scripts that make PTX share: pinned compiler wheels, kept in the user's cache, and a tidy format."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def install(*requirements: str) -> Path:
    """The folder that holds these wheels, unpacked. It is named after the first."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "m3-tools"
    folder = cache / requirements[0].replace("==", "-")
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            unpacked = Path(scratch) / "wheels"
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
            subprocess.run([*pip, unpacked, *requirements], check=True)
            unpacked.rename(folder)
    return folder


def tidy(ptx: str) -> str:
    """PTX without comments, indentation or blank lines."""
    lines = (" ".join(line.split("//")[0].split()) for line in ptx.splitlines())
    return "".join(f"{line}\n" for line in lines if line)
