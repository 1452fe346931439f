"""What the nodes share: their base class, and ComfyUI's forms for inputs and for audio."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

import m3

Input = tuple[str | list[str], dict[str, object]]
Inputs = dict[str, dict[str, Any]]
Audio = dict[str, Any]
"""ComfyUI's AUDIO: a `waveform` tensor, `[batch, channels, samples]`, and its `sample_rate`."""

NODE_ID = {"node": "UNIQUE_ID"}
"""The hidden input that gives `run` its node's id."""


class Node:
    TITLE: ClassVar[str]
    CATEGORY = "audio/m3"
    FUNCTION = "run"


def socket(kind: str, tooltip: str) -> Input:
    return kind, {"tooltip": tooltip}


def choice(options: Sequence[str], tooltip: str) -> Input:
    """The first option is the default."""
    return list(options), {"tooltip": tooltip}


def text(tooltip: str, default: str = "", multiline: bool = False) -> Input:
    return "STRING", {"tooltip": tooltip, "default": default, "multiline": multiline}


def switch(default: bool, tooltip: str) -> Input:
    return "BOOLEAN", {"tooltip": tooltip, "default": default}


def whole(default: int, low: int, high: int, tooltip: str) -> Input:
    return "INT", {"tooltip": tooltip, "default": default, "min": low, "max": high}


def number(default: float, low: float, high: float, step: float, tooltip: str) -> Input:
    return "FLOAT", {"tooltip": tooltip, "default": default, "min": low, "max": high, "step": step, "round": 0.01}


def seed(tooltip: str) -> Input:
    kind, options = whole(0, 0, 2**53 - 1, tooltip)  # The page would round a larger one.
    return kind, {**options, "control_after_generate": True}


def unless_blank(words: str) -> str | None:
    return words if words.strip() else None


def to_audio(sound: m3.Take | m3.Speech) -> Audio:
    # A copy, so that a node which works in place cannot change the take.
    channels = np.atleast_2d(sound.audio.T).copy()
    return {"waveform": torch.from_numpy(channels[np.newaxis]), "sample_rate": sound.sample_rate}


def from_audio(audio: Audio) -> tuple[np.ndarray, int]:
    """The first of the batch, as `[samples, channels]`, and its rate."""
    return audio["waveform"][0].detach().float().cpu().numpy().T, audio["sample_rate"]
