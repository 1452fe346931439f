"""The keywords, which are the programs' options with `_` for `-`. None means the default."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from m3._errors import error
from m3._fields import FileFields, LoadFields, SongFields, SpeechFields

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from m3._takes import Speech, Take

StrPath: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = "Take | Mapping[str, Any] | StrPath"
"""A take, its recipe, or the recipe's file."""


class LoadOptions(LoadFields, total=False):
    """Which weights to load, and where. `m3-run --help` explains each."""


class SongOptions(SongFields, total=False):
    """A song's options. `m3-run --help` explains each. `from_` and `continue_` stand for Python's reserved words."""

    caption_file: StrPath | None
    lyrics_file: StrPath | None
    lora: StrPath | Sequence[StrPath] | None
    """Each as `FILE`, `FILE:STRENGTH` or `FILE:LM:DIT`. An empty list leaves out a recipe's adapters."""
    replay: Source | None
    continue_: Source | None
    replace: Source | None


class SpeechOptions(SpeechFields, total=False):
    """The options of speech. `m3-run speak --help` explains each."""

    text_file: StrPath | None
    voice_ref: StrPath | tuple[ArrayLike, int] | None
    """A recording of the voice to clone: a file, or float samples (`[samples]` or `[samples, channels]`) and their
    rate. You need the speaker's consent."""
    replay: Speech | StrPath | None
    """Earlier speech, or its recipe's file."""
    redo: Sequence[int] | None
    """The pieces of that to draw anew, from 1."""


class FileOptions(FileFields, total=False):
    """A file's samples, level and tags. `m3-run --help` explains each. `tags=False` writes none at all."""

    cover: StrPath | None


class ConvertOptions(TypedDict, total=False):
    """What to write. `m3-convert --help` explains each."""

    out: StrPath | None
    type: str | Sequence[str] | None
    spec: StrPath | None
    slim_head: bool | None
    lm_type: str | None
    depth_type: str | None
    dit_type: str | None
    keep_type: str | Sequence[str] | None
    lora: StrPath | Sequence[StrPath] | None
    imatrix: StrPath | None
    fit: int | str | None
    fit_size: int | str | None
    fit_duration: float | str | None
    fit_spec: StrPath | None
    layout: str | None
    name: str | None
    threads: int | None
    demo: bool | None


_PATHS = {"caption_file", "lyrics_file", "text_file", "replay", "continue_", "replace"}
_PATHS |= {"voices", "voice_ref", "cover", "subtitles"}


def check_keywords(given: Mapping[str, object], known: type[Any]) -> None:
    """Refuses a keyword that `known` lacks, as a function with a written-out signature would."""
    homes = {"`save`": FileOptions, "`Model` or `Speaker`": LoadOptions}
    for name in given.keys() - known.__annotations__.keys():
        hints = [f"; give it to {home}" for home, options in homes.items() if name in options.__annotations__]
        raise TypeError(f"unexpected keyword argument {name!r}{''.join(hints)}")


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def as_word(value: object) -> str:
    """As a shell would pass it."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else str(value)


def to_json(options: Mapping[str, object]) -> str:
    """The fields that the library reads."""

    def plain(value: object) -> object:
        if hasattr(value, "dtype") and hasattr(value, "item"):
            return value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise TypeError(f"m3 cannot use a {type(value).__name__}")

    def field(name: str, value: object) -> str:
        if name in _PATHS and isinstance(value, str | os.PathLike):
            value = os.path.expanduser(value)
        try:
            text = json.dumps(value, default=plain, allow_nan=False, ensure_ascii=False)
            # This refuses half of a surrogate pair.
            return f'"{name.rstrip("_")}": {text.encode().decode()}'
        except (TypeError, ValueError) as cause:
            raise error("invalid", f"{name}: {cause}", name) from None

    return "{" + ", ".join(field(name, value) for name, value in options.items() if value is not None) + "}"
