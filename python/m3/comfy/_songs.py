"""The nodes that make and edit songs."""

from pathlib import Path
from typing import Any

import m3
from m3.comfy import _adapters, _folders
from m3.comfy._memory import Loaded
from m3.comfy._node import (
    NODE_ID,
    Audio,
    Input,
    Inputs,
    Node,
    choice,
    number,
    seed,
    socket,
    text,
    to_audio,
    unless_blank,
    whole,
)
from m3.comfy._status import reporting

Takes = tuple[list[Audio], list[m3.Take]]

_MODEL = socket("M3_MODEL", "From one of m3's two loaders of MiniMax-Music3.")
_CONNECTED = "(the connected take)"
_PRESETS = ("standard", "fast", "draft", "reference")
_OWN_PRESET = "(the song's own)"


class _Composer(Node):
    RETURN_TYPES = ("AUDIO", "M3_TAKE")
    RETURN_NAMES = ("audio", "take")
    OUTPUT_TOOLTIPS = ("Each take, in stereo.", "Each take with its recipe, to save or to edit.")
    # Takes differ in length, so a batch would have to be padded. With a list, the next node runs once for each.
    OUTPUT_IS_LIST = (True, True)

    def _generate(self, node: str, loaded: Loaded[m3.Model], lora: str = "", **options: Any) -> Takes:
        with reporting(node) as progress, loaded.in_use() as model:
            takes = model.generate(lora=_adapters.listed(lora), progress=progress, **options)
        return [to_audio(take) for take in takes], takes


class Song(_Composer):
    TITLE = "Make a song (m3)"
    DESCRIPTION = "Makes a song from a caption and lyrics with MiniMax-Music3."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs = {
            "model": _MODEL,
            "caption": text("The music: genre, mood, tempo, voice and instruments.", multiline=True),
            "lyrics": text("The words, under tags such as [verse]. Blank makes an instrumental.", multiline=True),
            "seed": seed("Decides the song. Keep it fixed while you edit the take."),
            "duration": number(0, 0, 360, 1, "The most seconds. At 0 the model decides, up to six minutes."),
            "min_duration": number(0, 0, 360, 1, "The song may not end before so many seconds."),
            "takes": whole(1, 1, 16, "Songs to compose at once, with the seeds from seed on."),
            "preset": choice(_PRESETS, "Fast and draft render the same tune with less work, and reference with more."),
            "steps": whole(0, 0, 200, "Denoising steps for each window. At 0 the preset decides."),
            "guidance": number(1.7, 0, 10, 0.1, "How closely the sound follows the codes."),
            "ar_guidance": number(1.5, 0, 10, 0.1, "How closely the codes follow the text."),
            "top_k": whole(50, 1, 1024, "The candidates for each code."),
        }
        lora = _adapters.widget("Blank uses none.")
        return {"required": inputs, "optional": {"lora": lora}, "hidden": NODE_ID}

    def run(self, node: str, model: Loaded[m3.Model], lyrics: str, **options: Any) -> Takes:
        for name in ("duration", "min_duration", "steps"):
            options[name] = options[name] or None
        return self._generate(node, model, lyrics=unless_blank(lyrics), instrumental=not lyrics.strip(), **options)


class _Editor(_Composer):
    """A node that starts from the connected take, or from a recipe."""

    @classmethod
    def _inputs(cls, own: dict[str, Input]) -> Inputs:
        recipes = choice([_CONNECTED, *_folders.recipes()], "The connected take, or a recipe in output or input.")
        optional = {
            "take": socket("M3_TAKE", "A song from this workflow."),
            "lora": _adapters.widget("They take the place of the song's own, which blank keeps."),
        }
        return {"required": {"model": _MODEL, "recipe": recipes, **own}, "optional": optional, "hidden": NODE_ID}

    @classmethod
    def IS_CHANGED(cls, recipe: str = _CONNECTED, **_: Any) -> int:
        return 0 if recipe == _CONNECTED else _recipe_file(recipe).stat().st_mtime_ns

    def _source(self, recipe: str, take: m3.Take | m3.Speech | None = None) -> m3.Take | Path:
        if isinstance(take, m3.Speech):
            raise m3.InvalidError("take is speech, and only a song can be edited")
        if (take is None) == (recipe == _CONNECTED):
            raise m3.InvalidError(f"either connect a take and set recipe to {_CONNECTED}, or choose a recipe alone")
        return take or _recipe_file(recipe)


class Replace(_Editor):
    TITLE = "Replace a section (m3)"
    DESCRIPTION = "Draws one span of a song again, with any new text, and keeps the rest."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs = {
            "from": number(0, 0, 360, 0.2, "Where the span begins, in seconds."),
            "to": number(10, 0, 360, 0.2, "Where the span ends, in seconds."),
            "caption": text("A new caption. Blank keeps the song's.", multiline=True),
            "lyrics": text("The whole lyrics, with the change in its place. Blank keeps the song's.", multiline=True),
            "seed": seed("Decides the new span."),
            "candidates": whole(8, 1, 16, "Spans to draw. They are ranked by how well the song goes on after each."),
            "takes": whole(1, 1, 16, "How many of the best candidates to render."),
        }
        return cls._inputs(inputs)

    def run(self, node: str, model: Loaded[m3.Model], recipe: str, caption: str, lyrics: str, **options: Any) -> Takes:
        options["from_"] = options.pop("from")
        options["replace"] = self._source(recipe, options.pop("take", None))
        return self._generate(node, model, caption=unless_blank(caption), lyrics=unless_blank(lyrics), **options)


class Again(_Editor):
    TITLE = "Render again or continue (m3)"
    DESCRIPTION = "Renders a song again, such as a draft at full quality, or adds to its end."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs = {
            "preset": choice((_OWN_PRESET, *_PRESETS), "How much work the rendering gets."),
            "extend": number(0, 0, 360, 1, "The seconds to add. At 0 the song stays as it is."),
            "seed": seed("Decides what is added."),
        }
        return cls._inputs(inputs)

    def run(
        self, node: str, model: Loaded[m3.Model], recipe: str, preset: str, lora: str = "", **options: Any
    ) -> Takes:
        source = self._source(recipe, options.pop("take", None))
        options = {"continue_": source, **options} if options["extend"] else {"replay": source}
        return self._generate(node, model, lora, preset=None if preset == _OWN_PRESET else preset, **options)


def _recipe_file(name: str) -> Path:
    path = _folders.recipes().get(name)
    if path is None:
        raise m3.NotFoundError(f"{name} is not a recipe in ComfyUI's output or input folder")
    return path
