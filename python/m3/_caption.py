"""The structured form of caption."""

from __future__ import annotations

from m3 import _native
from m3._errors import error
from m3._options import to_json


def caption(
    genre: str,
    *,
    bpm: int | None = None,
    key: str | None = None,
    mood: str | None = None,
    vocal: str | None = None,
    instruments: str | None = None,
) -> str:
    """A caption in the form that the model was trained on, as `m3-run caption` prints it."""
    fields = {"genre": genre, "bpm": bpm, "key": key, "mood": mood, "vocal": vocal, "instruments": instruments}
    text = to_json(fields)
    try:
        return _native.caption(text)
    except ValueError as cause:
        raise error("invalid", *cause.args) from None
