"""Everything that ComfyUI takes from m3. Importing this also joins ComfyUI's model folders and memory management."""

from m3.comfy import _folders, _memory
from m3.comfy._adapters import ChooseAdapter
from m3.comfy._loaders import LoadComfyFiles, LoadModel, LoadSpeaker
from m3.comfy._save import Save
from m3.comfy._songs import Again, Replace, Song
from m3.comfy._speak import Speak

# Saved workflows hold these names, and each node's widgets by position. Add new widgets at the end, as optional.
NODE_CLASS_MAPPINGS = {
    "M3LoadModel": LoadModel,
    "M3LoadComfyFiles": LoadComfyFiles,
    "M3ChooseAdapter": ChooseAdapter,
    "M3Song": Song,
    "M3Replace": Replace,
    "M3Again": Again,
    "M3LoadSpeaker": LoadSpeaker,
    "M3Speak": Speak,
    "M3Save": Save,
}
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}

_folders.register()
_memory.register()
