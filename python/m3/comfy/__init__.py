"""Nodes for ComfyUI. `python -m m3.comfy FOLDER` adds them to the ComfyUI in that folder.

The nodes are in `m3.comfy.nodes`, which can be imported only inside ComfyUI. `pack` is the folder that ComfyUI loads.
"""
