"""Songs with MiniMax Music 3, and speech with Higgs Audio, on your own GPU or CPU.

    import m3

    model = m3.Model(demo=True)  # a built-in toy; or m3.Model("audio-cpp/MiniMax-Music3-GGUF")
    takes = model.generate("Slow indie folk", lyrics="[verse]\\nPaper boats", seed=7, duration=5)
    takes[0].save("song.flac")

The work runs on threads of its own, without the GIL. Ctrl-C, or an exception from a `progress` callback, stops it.
"""

from m3 import _drivers
from m3._caption import caption
from m3._convert import Package, convert
from m3._errors import (
    BackendError,
    DoesNotFitError,
    Error,
    InvalidError,
    NotFoundError,
    NoticeWarning,
    OutputError,
)
from m3._events import Audio, Notice, Progress
from m3._models import Model, Speaker
from m3._native import BUILD as _BUILD
from m3._options import ConvertOptions, FileOptions, LoadOptions, SongOptions, SpeechOptions
from m3._takes import Speech, Take

__version__: str = _BUILD.split()[0]

_drivers.isolate()

__all__ = [
    "Audio",
    "BackendError",
    "ConvertOptions",
    "DoesNotFitError",
    "Error",
    "FileOptions",
    "InvalidError",
    "LoadOptions",
    "Model",
    "NotFoundError",
    "Notice",
    "NoticeWarning",
    "OutputError",
    "Package",
    "Progress",
    "SongOptions",
    "Speaker",
    "Speech",
    "SpeechOptions",
    "Take",
    "caption",
    "convert",
]
