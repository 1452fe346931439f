"""The nodes that open a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import folder_paths

import m3
from m3._events import Callback
from m3.comfy import _conversion, _folders
from m3.comfy._memory import Loaded, Model, load
from m3.comfy._node import NODE_ID, Input, Inputs, Node, choice, switch, text, whole
from m3.comfy._status import reporting

_DEMO = "(demo)"
_DEFAULT = "(last converted by m3-convert)"
_PUBLISHED = ("audio-cpp/MiniMax-Music3-GGUF", "Serveurperso/MiniMax-Music3-GGUF", "scragnog/MiniMax-Music3-GGUF")

_HARDWARE = {
    "backend": choice(("auto", "cuda", "wgpu", "cpu"), "auto takes CUDA, then another GPU through wgpu, then the CPU."),
    "device": whole(0, 0, 63, "The GPU, as `m3-run devices` numbers them."),
    "kv_type": choice(("f16", "q8_0"), "q8_0 halves the language model's cache, for small cards."),
    "keep_loaded": switch(True, "On keeps the weights until ComfyUI needs the memory. Off frees them after each use."),
}


class LoadModel(Node):
    TITLE = "Load MiniMax-Music3 (m3)"
    DESCRIPTION = "Opens a package of MiniMax-Music3, and downloads it first if it is on the hub."
    RETURN_TYPES = ("M3_MODEL",)
    RETURN_NAMES = ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        about = "A package in models/m3, a toy music box that does not sing, or a download of 8 to 14 GB."
        return _package_inputs(
            choice([*_folders.packages(speech=False), _DEMO, _DEFAULT, *_PUBLISHED], about),
            text("Such as q4_0. Blank takes the last converted, or from the hub the best that fits."),
        )

    def run(self, node: str, model: str, other: str, variant: str, **hardware: Any) -> tuple[Loaded[m3.Model]]:
        with reporting(node) as progress:
            return (_open(m3.Model, _source(model, other), variant, progress, **hardware),)


class LoadComfyFiles(Node):
    TITLE = "Load MiniMax-Music3 from Comfy files (m3)"
    DESCRIPTION = "Converts Comfy-Org's three files into a package in models/m3 the first time, and opens that."
    RETURN_TYPES = ("M3_MODEL",)
    RETURN_NAMES = ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        files = {
            "text_encoder": choice(_files("text_encoders"), "Any of the minimax_music3_text_encoder files."),
            "diffusion_model": choice(_files("diffusion_models"), "Any of the minimax_music3_dit files."),
            "vae": choice(_files("vae"), "minimax_music3_dav.safetensors."),
            "type": choice(_conversion.TYPES, "The type to convert to. q8_0 is nearly lossless; q4_0 suits 8 GB."),
        }
        return {"required": files | _HARDWARE, "hidden": NODE_ID}

    @classmethod
    def IS_CHANGED(cls, text_encoder: str, diffusion_model: str, vae: str, **_: Any) -> str:
        return _comfy_files(text_encoder, diffusion_model, vae).package_name

    def run(
        self, node: str, text_encoder: str, diffusion_model: str, vae: str, type: str, **hardware: Any
    ) -> tuple[Loaded[m3.Model]]:
        with reporting(node) as progress:
            package = _comfy_files(text_encoder, diffusion_model, vae).converted(type, progress)
            return (_open(m3.Model, package, type, progress, **hardware),)


class LoadSpeaker(Node):
    TITLE = "Load Higgs Audio, non-commercial (m3)"
    DESCRIPTION = "Opens Higgs Audio v3, whose licence allows only research and non-commercial use."
    RETURN_TYPES = ("M3_SPEAKER",)
    RETURN_NAMES = ("speaker",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        about = "A package in models/m3, a toy that only hums, or a download of 9.3 GB that is converted once."
        return _package_inputs(
            choice([*_folders.packages(speech=True), _DEMO, _DEFAULT, _conversion.HIGGS], about),
            text("Such as q4_0. Blank takes the last converted, or q8_0 for the download."),
        )

    def run(self, node: str, model: str, other: str, variant: str, **hardware: Any) -> tuple[Loaded[m3.Speaker]]:
        with reporting(node) as progress:
            source = _source(model, other)
            if source == _conversion.HIGGS:
                variant = variant.strip() or "q8_0"
                source = _conversion.higgs(variant, progress)
            return (_open(m3.Speaker, source, variant, progress, **hardware),)


def _package_inputs(model: Input, variant: Input) -> Inputs:
    other = text("Any package's folder, or OWNER/NAME on the hub. Unless it is blank, it is used in place of model.")
    return {"required": {"model": model, "other": other, "variant": variant, **_HARDWARE}, "hidden": NODE_ID}


def _source(model: str, other: str) -> str | Path:
    # Windows' "Copy as path" adds quotes.
    if typed := other.strip().strip('"'):
        return typed
    return model if model in (_DEMO, _DEFAULT, _conversion.HIGGS, *_PUBLISHED) else _folders.place(model)


def _open(
    kind: type[Model], source: str | Path, variant: str, progress: Callback, keep_loaded: bool, **hardware: Any
) -> Loaded[Model]:
    # Naming even the first GPU would rule out the CPU.
    hardware["device"] = hardware["device"] or None
    # A widget always has a value, and its default must not overrule a recipe.
    hardware["kv_type"] = None if hardware["kv_type"] == "f16" else hardware["kv_type"]

    def open_model() -> Model:
        if source == _DEMO:
            return kind(demo=True, progress=progress, **hardware)
        where = None if source == _DEFAULT else source
        return kind(where, variant=variant.strip() or None, progress=progress, **hardware)

    return load(open_model, hardware["backend"], keep_loaded)


def _files(folder: str) -> Sequence[str]:
    """Those that look like Music 3's come first, and so are the default."""
    return sorted(folder_paths.get_filename_list(folder), key=lambda name: "music3" not in name.lower())


def _comfy_files(text_encoder: str, diffusion_model: str, vae: str) -> _conversion.ComfyFiles:
    return _conversion.ComfyFiles({"text_encoders": text_encoder, "diffusion_models": diffusion_model, "vae": vae})
