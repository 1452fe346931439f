"""The input for adapters, which is text as `--lora` takes it, and the node that writes it from `models/loras`."""

import os
from typing import Any

import folder_paths

from m3.comfy._node import NODE_ID, Input, Inputs, Node, choice, number, text

_FOLDER = "loras"


def widget(blank: str) -> Input:
    about = "Adapters, from Choose an adapter, or one a line: a file, a folder or a hub id, with any :STRENGTH."
    return text(f"{about} {blank}", multiline=True)


def listed(lines: str) -> list[str] | None:
    # Windows' "Copy as path" adds quotes.
    return [line.strip().replace('"', "") for line in lines.splitlines() if line.strip()] or None


class ChooseAdapter(Node):
    TITLE = "Choose an adapter (m3)"
    DESCRIPTION = "Names a LoRA, or another kind of adapter, in models/loras for the lora input of m3's song nodes."
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("lora",)
    OUTPUT_TOOLTIPS = ("For a song node, or for another of these nodes.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        files = [name for name in folder_paths.get_filename_list(_FOLDER) if name.endswith(".safetensors")]
        inputs = {
            "adapter": choice(
                files,
                "A file in models/loras that was trained for MiniMax-Music3. "
                "Keep any adapter_config.json with it, in a folder of their own.",
            ),
            "lm_strength": number(1, -4, 4, 0.05, "How much it changes the codes, which hold the tune and the words."),
            "dit_strength": number(1, -4, 4, 0.05, "How much it changes their sound."),
        }
        earlier = "STRING", {"tooltip": "Other adapters, which this one is added to.", "forceInput": True}
        return {"required": inputs, "optional": {"lora": earlier}, "hidden": NODE_ID}

    @classmethod
    def IS_CHANGED(cls, adapter: str, **_: Any) -> int:
        """A trainer may write the same file again."""
        return os.stat(folder_paths.get_full_path_or_raise(_FOLDER, adapter)).st_mtime_ns

    def run(self, node: str, adapter: str, lm_strength: float, dit_strength: float, lora: str = "") -> tuple[str]:
        path = os.path.abspath(folder_paths.get_full_path_or_raise(_FOLDER, adapter))
        return (f"{lora}\n{path}:{lm_strength}:{dit_strength}".lstrip(),)
