"""m3's nodes for ComfyUI. Their code is in the m3 package, so that it always matches the library under it."""

import platform
import sys
import sysconfig
from pathlib import Path

# A released pack carries that package, so pip is never asked for a name that anyone might register.
# On Windows, `machine` is the processor's, which may be emulating this Python's.
_system = sysconfig.get_platform() if sys.platform == "win32" else f"{sys.platform}-{platform.machine().lower()}"
_carried = Path(__file__).resolve().parent / "lib" / _system
if _carried.is_dir():
    sys.path.insert(0, str(_carried))

try:
    from m3.comfy.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
except ModuleNotFoundError as error:
    if error.name not in ("m3", "m3.comfy"):
        raise
    if "m3" in sys.modules and _carried.is_dir():
        raise ImportError(f"Another project's module has taken the name m3: {sys.modules['m3']}") from None
    raise ImportError(
        f"This pack has no m3 for {_system}, and ComfyUI's Python lacks m3 too. Take the released pack for this system, "
        f'or build m3 from a clone with: "{sys.executable}" -m pip install PATH/TO/CLONE/python '
        "(the package that is named m3 on PyPI is another project's)"
    ) from None

WEB_DIRECTORY = "web"

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
