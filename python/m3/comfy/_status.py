"""Showing a node's progress and notices, and obeying the cancel button."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy import model_management
from comfy.utils import ProgressBar
from server import PromptServer

import m3
from m3._events import Callback

_STEPS = 200
_WORDS = {
    "fetch": "Downloading",
    "convert": "Converting",
    "selftest": "Checking the GPU",
    "load": "Loading",
    "prompt": "Reading the text",
    "compose": "Composing",
    "audition": "Ranking the candidates",
    "flow": "Rendering",
    "vocoder": "Rendering",
    "speak": "Speaking",
}


@contextmanager
def reporting(node: str) -> Iterator[Callback]:
    """Gives the `progress` callback for a node's work, and shows the notices that are raised in the block."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **named: Any) -> None:
        if issubclass(category, m3.NoticeWarning):
            logging.getLogger("m3").warning("m3: %s", message)
            server = PromptServer.instance
            server.send_sync("m3.notice", {"node": node, "message": str(message)}, server.client_id)
            # While the hub is down, notices are all that is heard.
            model_management.throw_exception_if_processing_interrupted()
        else:
            show_other(message, category, *where, **named)

    bar = _Bar(node)
    outcome = "Stopped"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", m3.NoticeWarning)
            warnings.showwarning = show
            yield bar
        outcome = "Done"
    finally:
        bar.close(outcome)


class _Bar:
    """The node's progress bar and the line of text under it. Each is sent only when it changes."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._bar = ProgressBar(_STEPS)
        self._step = -1
        self._text = ""

    def __call__(self, progress: m3.Progress) -> None:
        model_management.throw_exception_if_processing_interrupted()

        step = self._step
        if progress.fraction is not None:
            step = round(progress.fraction * _STEPS)
        elif progress.stage == "compose":
            # The length is still open. Composing is half the work, so this never passes the fraction that will follow.
            step = _STEPS * progress.done // (2 * progress.total)
        if step != self._step:
            self._step = step
            self._bar.update_absolute(step)

        text = _WORDS.get(progress.stage, progress.stage)
        if progress.seconds_left is not None:
            minutes, seconds = divmod(round(progress.seconds_left), 60)
            text += f", about {minutes}:{seconds:02} left"
        self._say(text)

    def close(self, outcome: str) -> None:
        # The page goes on showing the last line, and ignores an empty one.
        if self._text:
            self._say(outcome)

    def _say(self, text: str) -> None:
        if text != self._text:
            self._text = text
            server = PromptServer.instance
            server.send_progress_text(text, self._node, server.client_id)
