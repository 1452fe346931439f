"""The node that saves a take with its recipe."""

from pathlib import Path
from typing import Any

import folder_paths

import m3
from m3.comfy._node import NODE_ID, Inputs, Node, choice, number, socket, text, unless_blank
from m3.comfy._status import reporting


class Save(Node):
    TITLE = "Save with recipe (m3)"
    DESCRIPTION = "Writes a take to the output folder with its recipe beside it, so that it can be edited later."
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs = {
            "take": socket("M3_TAKE", "A song or speech from one of m3's nodes."),
            "filename_prefix": text("The start of the file's path in the output folder.", default="audio/m3"),
            "format": choice(("flac", "wav", "mp3", "opus", "aac", "m4a"), "The kind of file."),
            "loudness": number(0, -40, 0, 1, "In LUFS, up to -5, such as -14 for streaming. 0 keeps the level."),
            "title": text("For the file's tags."),
            "artist": text("For the file's tags."),
        }
        return {"required": inputs, "hidden": NODE_ID}

    def run(
        self,
        node: str,
        take: m3.Take | m3.Speech,
        filename_prefix: str,
        format: str,
        loudness: float,
        title: str,
        artist: str,
    ) -> dict[str, Any]:
        # This refuses a prefix that leads out of the output folder, and finds the next free number.
        folder, stem, count, subfolder, _ = folder_paths.get_save_image_path(
            filename_prefix, folder_paths.get_output_directory()
        )
        path = Path(folder, f"{stem}_{count:05}_.{format}")
        with reporting(node):
            take.save(path, loudness=loudness or None, title=unless_blank(title), artist=unless_blank(artist))
        return {"ui": {"audio": [{"filename": path.name, "subfolder": subfolder, "type": "output"}]}}
