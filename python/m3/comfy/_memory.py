"""Sharing the GPU with ComfyUI, which cannot see m3's memory. At most one of our models holds any."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from comfy import model_management

import m3

Model = TypeVar("Model", m3.Model, m3.Speaker)

# Weak, so that a model is also freed when ComfyUI forgets its loader's output.
_idle: weakref.WeakSet[m3.Model | m3.Speaker] = weakref.WeakSet()


@dataclass(frozen=True)
class Loaded(Generic[Model]):
    """What a loader passes to the other nodes."""

    model: Model
    keep_loaded: bool

    @contextmanager
    def in_use(self) -> Iterator[Model]:
        """Clears the device for the model, which may then be unloaded at any time after the block."""
        _idle.discard(self.model)
        try:
            make_room(self.model.backend)
            yield self.model
        finally:
            _idle.add(self.model)
            if not self.keep_loaded:
                _unload()


def load(open_model: Callable[[], Model], backend: str, keep_loaded: bool) -> Loaded[Model]:
    """Clears the device first, since m3 chooses a GPU and a hub variant by the memory that is free."""
    make_room(backend)
    model = open_model()
    _idle.add(model)
    return Loaded(model, keep_loaded)


def make_room(backend: str) -> None:
    _unload()
    if backend != "cpu":
        model_management.unload_all_models()
        model_management.soft_empty_cache()


def register() -> None:
    """Has ComfyUI unload our model whenever it is short of memory.

    ComfyUI has no hook for this. Its own list of loaded models takes only objects with some twenty private methods,
    which change between releases. But Unload Models, `POST /free` and the loading of any model all call `free_memory`.
    """
    free_memory = model_management.free_memory

    @functools.wraps(free_memory)
    def free_ours_first(memory_required: float, device: object, *rest: Any, **named: Any) -> Any:
        if _idle and memory_required > model_management.get_free_memory(device):
            _unload()
        return free_memory(memory_required, device, *rest, **named)

    model_management.free_memory = free_ours_first


def _unload() -> None:
    for model in list(_idle):
        _idle.discard(model)
        model.unload()
        logging.getLogger("m3").info("m3: unloaded %s from %s", model.variant, model.device)
