"""The `m3-run` and `m3-convert` commands that the wheel installs.

This is why the package imports NumPy only where it is used: it would slow each start, and its threads would take the
hang-up that `m3-run` masks in order to outlive its terminal.
"""

import signal
import sys

from m3 import _native


def _main(name: str) -> int:
    # Python's own handler only sets a flag, which nothing would look at until the program had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main([name, *sys.argv[1:]], name == "m3-convert")


def run() -> int:
    return _main("m3-run")


def convert() -> int:
    return _main("m3-convert")
