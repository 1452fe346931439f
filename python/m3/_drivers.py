"""Has a child process meet each GPU's driver first, so that a crash there does not end this one."""

import sys
from pathlib import Path

from m3 import _native

# It loads the very library that this process has, and nothing else: not the user's script, nor any site's start-up code.
_CHILD = """
import importlib.util, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
native.try_driver()
"""


def isolate() -> None:
    """Does nothing in a frozen or embedded Python, whose executable is an application that must not be started again."""
    if not getattr(sys, "frozen", False) and Path(sys.executable or "").name.lower().startswith(("python", "pypy")):
        _native.isolate_drivers(sys.executable, ["-I", "-S", "-c", _CHILD, str(Path(_native.__file__).absolute())])
