"""From a checkpoint to a package."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from m3 import _native
from m3._events import Callback
from m3._options import ConvertOptions, StrPath, as_list, as_word, check_keywords
from m3._tasks import result

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Package:
    """A folder of quantized weights. `Model` and `Speaker` take it as they take its path."""

    path: Path
    variants: tuple[str, ...]
    """Those that the conversion made. The folder may hold others."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def convert(*sources: StrPath, progress: Callback | None = None, **options: Unpack[ConvertOptions]) -> Package:
    """Repacks a checkpoint of Music 3 or Higgs Audio, as `m3-convert` does.

    `sources` are folders, files or a hub id. With none, the released Music 3 is downloaded, which is 28 GB. If the
    conversion is stopped, by Ctrl-C or by an exception from `progress`, the same call goes on from the finished files.
    """
    check_keywords(options, ConvertOptions)
    words = ["m3-convert", "--json"]
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        values = [value for value in as_list(given) if value is not None and value is not False]
        words += [flag if value is True else f"{flag}={as_word(value)}" for value in values]
    made = json.loads(result(_native.convert([*words, "--", *map(as_word, sources)]), progress))["variants"]
    return Package(Path(made[0]["path"]), tuple(variant["name"] for variant in made))
