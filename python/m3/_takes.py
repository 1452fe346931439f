"""Finished audio, with what it takes to make it again."""

from __future__ import annotations

import base64
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from m3 import _native
from m3._errors import error
from m3._events import Samples
from m3._options import FileOptions, StrPath, check_keywords, to_json
from m3._tasks import result

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(eq=False, repr=False)
class _Sound:
    audio: Samples
    sample_rate: int
    seed: int
    _number: int = field(kw_only=True)
    _made: dict[str, Any] = field(kw_only=True)
    """What the native half said of it, and needs back in order to save it."""

    @property
    def seconds(self) -> float:
        """The audio's length."""
        return len(self.audio) / self.sample_rate

    def _save(self, path: StrPath, options: dict[str, Any]) -> Path:
        import numpy as np

        speaks, audio = isinstance(self, Speech), np.asarray(self.audio)
        if audio.ndim == 0 or audio.shape[1:] != (() if speaks else (2,)) or audio.dtype.kind != "f":
            raise error("invalid", f"audio must be floats, shaped {'[samples]' if speaks else '[samples, 2]'}")
        samples = audio.astype(np.float32, copy=False).tobytes()
        path = os.path.expanduser(path)
        result(_native.save(path, json.dumps(self._made), (samples, self.sample_rate), to_json(options)))
        return Path(path)

    def __repr__(self) -> str:
        return f"<m3.{type(self).__name__}: {self.seconds:.1f} s at {self.sample_rate} Hz, seed {self.seed}>"

    def _repr_html_(self) -> str:
        """A player, for notebooks. As MP3 a song adds a fifth as much to the notebook as it would as WAV."""
        with tempfile.TemporaryDirectory() as folder:
            data = base64.b64encode(self._save(Path(folder, "take.mp3"), {"tags": False}).read_bytes()).decode()
        return f'<audio controls src="data:audio/mpeg;base64,{data}"></audio><br>seed {self.seed}'


class Take(_Sound):
    """A song. It can be pickled, and plays when a notebook shows it.

    `audio` is float32, `[samples, 2]`, from -1 to 1, at `sample_rate`. It equals the f32 WAV that `m3-run` writes for
    `seed`.
    """

    @property
    def recipe(self) -> dict[str, Any]:
        """Its text, settings, seeds and codes: all that `replay`, `continue_` and `replace` need. It is plain JSON."""
        recipe: dict[str, Any] = json.loads(self._made["recipe"])
        return recipe

    @property
    def lrc(self) -> str | None:
        """Its synced lyrics, if it was made with `lrc=True`."""
        lrc: str | None = self._made["lrc"]
        return lrc

    def save(self, path: StrPath, *, overwrite: bool = False, **options: Unpack[FileOptions]) -> Path:
        """Writes a .wav, .flac, .mp3, .opus, .aac or .m4a file, and beside it the recipe and any synced lyrics.

        They are the files that `m3-run --out` writes. Any earlier song of that name moves to `m3-replaced/`, or with
        `overwrite` is discarded. Returns `path`.
        """
        check_keywords(options, FileOptions)
        return self._save(path, {**options, "overwrite": overwrite})


class Speech(_Sound):
    """A spoken text. It can be pickled, and plays when a notebook shows it.

    `audio` is float32, `[samples]`, from -1 to 1, at `sample_rate`. It equals the f32 WAV that `m3-run speak` writes
    for `seed`.
    """

    @property
    def recipe(self) -> str:
        """Its pieces and codes, as JSON Lines, for `replay`. A cloned voice is in it only with `keep_voices=True`."""
        return str(self._made["earlier_recipe"] + self._made["recipe"])

    @property
    def pieces(self) -> list[dict[str, Any]]:
        """The pieces that the text was spoken in, each with its `text`, `start_s` and `end_s`."""
        return [dict(piece) for piece in self._made["pieces"]]

    def save(
        self,
        path: StrPath,
        *,
        subtitles: StrPath | None = None,
        overwrite: bool = False,
        **options: Unpack[FileOptions],
    ) -> Path:
        """Writes a .wav, .flac, .mp3, .opus, .aac or .m4a file, its recipe, and any .srt or .vtt `subtitles`.

        They are the files that `m3-run speak --out` writes. Any of those names move to `m3-replaced/`, or with
        `overwrite` are discarded. Returns `path`.
        """
        check_keywords(options, FileOptions)
        return self._save(path, {**options, "subtitles": subtitles, "overwrite": overwrite})
