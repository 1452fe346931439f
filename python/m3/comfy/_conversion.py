"""Converting a checkpoint once. The package's name says what it was made from, so no record has to be kept."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import folder_paths

import m3
from m3._events import Callback
from m3.comfy import _folders

TYPES = ("q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "bf16")
HIGGS = "bosonai/higgs-tts-3-4b"


class ComfyFiles:
    """Music 3 as Comfy-Org publishes it, given as a file's name for each of three model folders."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._paths = {kind: Path(folder_paths.get_full_path_or_raise(kind, name)) for kind, name in names.items()}
        # Hashing up to 28 GB on each run would take as long as converting it.
        stats = [path.stat() for path in self._paths.values()]
        self._prefix = f"comfy-{_digest(list(names.values()))}-"
        self.package_name = self._prefix + _digest([(stat.st_size, stat.st_mtime_ns) for stat in stats])

    def converted(self, type: str, progress: Callback) -> Path:
        """A package with a variant named `type`. Any that was made from earlier files of these names is deleted."""
        package = _folders.place(self.package_name)
        if not _has_variant(package, type):
            # Any other type would round an int8 DiT a second time.
            dit_type = "q8_r" if _is_int8(self._paths["diffusion_models"]) else None
            sources = self._paths.values()
            m3.convert(
                *sources, out=package, type=type, name=type, dit_type=dit_type, slim_head=True, progress=progress
            )
        for other in package.parent.glob(self._prefix + "[0-9a-f]" * 8):
            if other != package:
                # Windows keeps a file that is in use. The next run tries again.
                shutil.rmtree(other, ignore_errors=True)
        return package


def higgs(type: str, progress: Callback) -> Path:
    """A package of the released Higgs Audio, which is published only as a checkpoint, with a variant named `type`."""
    if type not in TYPES:
        raise m3.InvalidError(f"variant must be one of {', '.join(TYPES)} for {HIGGS}, not {type!r}")
    package = _folders.place("higgs-tts-3-4b")
    if not _has_variant(package, type):
        m3.convert(HIGGS, out=package, type=type, name=type, progress=progress)
    return package


def _has_variant(package: Path, name: str) -> bool:
    # The converter writes this file only when the variant is whole.
    return (package / "variants" / f"{name}.toml").is_file()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def _is_int8(path: Path) -> bool:
    """Whether a safetensors header names that type. What is wrong with any other file is for the converter to say."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return b'"I8"' in file.read(min(length, 1 << 24))
