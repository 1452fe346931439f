"""Following the work that the native half does on a thread of its own."""

import json
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from m3._errors import NoticeWarning, error
from m3._events import Audio, Callback, Notice, Progress
from m3._native import Task

T = TypeVar("T")
Said = tuple[dict[str, Any], bytes]
"""An event that is not one of those that all tasks have, and its samples."""


def follow(task: Task) -> Generator[Progress | Notice | Said, None, None]:
    """A task's events. However this ends, the task has stopped by then."""
    try:
        for text, samples in iter(task.next, None):
            event = json.loads(text)
            match event["event"]:
                case "progress":
                    yield Progress(*map(event.get, ("stage", "done", "total", "fraction", "seconds_left")))
                case "notice":
                    yield Notice(event["message"], event["kind"], event["field"])
                case "error":
                    raise error(event["kind"], event["message"], event["field"])
                case _:
                    yield event, samples
    finally:
        task.stop()


def finish(events: Generator[Progress | Notice | Audio | T, None, None], progress: Callback | None = None) -> list[T]:
    """Waits for the results, and on the way calls `progress` and turns notices into warnings."""
    results: list[T] = []
    with closing(events):
        for event in events:
            if isinstance(event, Progress):
                if progress is not None:
                    progress(event)
            elif isinstance(event, Notice):
                warnings.warn(event.message, NoticeWarning, stacklevel=1 + sum(1 for _ in _own_frames()))
            elif not isinstance(event, Audio):
                results.append(event)
    return results


def result(task: Task, progress: Callback | None = None) -> Any:
    """Waits for a task that has one result."""
    said: list[Said] = finish(follow(task), progress)
    return said[-1][0]["result"]


def _own_frames() -> Iterator[object]:
    """The calls between here and the user's line, which is the one that a warning should show."""
    frame: Any = sys._getframe(2)
    while frame is not None and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        yield frame
        frame = frame.f_back
