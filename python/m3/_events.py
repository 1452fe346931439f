"""What is heard while the work goes on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Samples: TypeAlias = "NDArray[np.float32]"


@dataclass(frozen=True)
class Progress:
    """How far the work has come."""

    stage: str
    """`fetch`, `convert`, `selftest`, `load`, `prompt`, `compose`, `audition`, `flow`, `vocoder`, `lyrics` or `speak`.
    The stages of a song overlap."""
    done: int
    total: int
    """Of this stage. A song may end before its total, and a total may change."""
    fraction: float | None = None
    """Of the whole song, text or download, from 0 to 1. None while a song's length is open."""
    seconds_left: float | None = None
    """At the pace so far, once that is known."""


@dataclass(frozen=True)
class Notice:
    """Something that you should know. Outside a stream it comes as a `NoticeWarning`."""

    message: str
    kind: str
    field: str | None = None


@dataclass(frozen=True, eq=False)
class Audio:
    """The next samples of a take, shaped as its `audio` is."""

    take: int
    """From 0."""
    samples: Samples


Callback = Callable[[Progress], object]
