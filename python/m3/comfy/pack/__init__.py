"""m3's nodes for ComfyUI. Their code is in the m3 package, so that it always matches the library under it."""

import sys

try:
    from m3.comfy.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
except ModuleNotFoundError as error:
    if error.name not in ("m3", "m3.comfy"):
        raise
    raise ImportError(
        f'ComfyUI\'s Python lacks m3. Install its wheel with: "{sys.executable}" -m pip install PATH/TO/m3_music-*.whl '
        "(the package that is named m3 on PyPI is another project's)"
    ) from None

WEB_DIRECTORY = "web"

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
