"""Finding packages and recipes in ComfyUI's folders."""

import os
from pathlib import Path

import folder_paths


def register() -> None:
    """Adds `models/m3`, after any folder that `extra_model_paths.yaml` gives under the key `m3`."""
    folder_paths.add_model_folder_path("m3", os.path.join(folder_paths.models_dir, "m3"))


def roots() -> list[Path]:
    return [Path(root) for root in folder_paths.get_folder_paths("m3")]


def place(name: str) -> Path:
    """Where the package of that name is, or else where it should be written."""
    places = [root / name for root in roots()]
    return next((path for path in places if path.is_dir()), places[0])


def packages(speech: bool) -> list[str]:
    """The names of the packages for speech, or else of those for songs."""
    folders = {file.parent for root in roots() for file in root.glob("*/*.gguf")}
    return sorted({folder.name for folder in folders if any(folder.glob("codec*.gguf")) == speech})


def recipes() -> dict[str, Path]:
    """The recipes of songs in the output and input folders, by names such as `output/audio/m3_00001_.json`."""
    folders = {"output": folder_paths.get_output_directory(), "input": folder_paths.get_input_directory()}
    return {
        f"{name}/{path.relative_to(folder).as_posix()}": path
        for name, folder in folders.items()
        for path in sorted(Path(folder).rglob("*.json"))
        if _is_recipe(path)
    }


def _is_recipe(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return b'"m3_recipe"' in file.read(256)
    except OSError:
        return False
