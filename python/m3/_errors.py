"""What can go wrong. All of it can be pickled, and so can come back from another process."""


class Error(Exception):
    """Any failure of m3's. The message names the cause and the cure."""

    field: str | None = None
    """The keyword that is at fault, or else one that could be changed to help."""


class InvalidError(Error, ValueError):
    """An option, a text or a file that was given cannot be used as it is."""


class NotFoundError(Error, FileNotFoundError):
    """The model, its variant, a recipe, a file of text or a clip is not there."""


class DoesNotFitError(Error, MemoryError):
    """The device has too little memory. A shorter song or a smaller variant may fit."""


class BackendError(Error, RuntimeError):
    """The GPU or the back end cannot be used."""


class OutputError(Error, OSError):
    """A file cannot be written."""


class NoticeWarning(UserWarning):
    """Something that you should know, such as that a song is silent or that part of the lyrics was dropped."""


_CLASSES: dict[str, type[Error]] = {
    "invalid": InvalidError,
    "not_found": NotFoundError,
    "does_not_fit": DoesNotFitError,
    "out_of_memory": DoesNotFitError,
    "backend": BackendError,
    "output": OutputError,
}


def error(kind: str, message: str, field: str | None = None) -> Error:
    raised = _CLASSES.get(kind, Error)(message)
    raised.field = field
    return raised
