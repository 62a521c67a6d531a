"""Every error that weft_orbax raises on purpose."""

import contextlib
from collections.abc import Iterator


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a stored name can't drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class WeftError(Exception):
    """The base of all our errors."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class CorruptError(WeftError):
    """A file of the checkpoint is damaged, missing or malformed."""


class VersionError(WeftError):
    """The checkpoint is in a newer format than this release reads."""


class NotFoundError(WeftError, FileNotFoundError):
    """There is no checkpoint or store at the path."""


class ExistsError(WeftError, FileExistsError, ValueError):
    """The destination is taken. It is a ValueError too, as in Orbax."""


class MismatchError(WeftError, ValueError):
    """The checkpoint doesn't fit what was asked for, or a save's shards don't fit their array."""


class MissingLeafError(MismatchError, KeyError):
    """No leaf has the name that was looked up."""

    __str__ = Exception.__str__


class UnsupportedError(WeftError, ValueError, TypeError):
    """A leaf, option or argument that we can't honour."""


class LimitError(WeftError, ValueError):
    """The input is past a limit stated in docs/guarantees.md."""


class StorageError(WeftError, OSError):
    """The file system or bucket failed or refused a request."""


class AbortedError(WeftError):
    """The operation was cancelled, timed out, or failed in another process."""


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Turns an OSError into a StorageError that says what we were `doing`, keeping its errno."""
    try:
        yield
    except WeftError:
        raise
    except OSError as cause:
        error = StorageError(f"{doing}: {cause}")
        error.errno = cause.errno
        raise error from cause


@contextlib.contextmanager
def located(path: str) -> Iterator[None]:
    """Adds the checkpoint's path to our errors from code that knows only the leaf."""
    try:
        yield
    except WeftError as error:
        error.args = (f"{printable(path)}: {error}",)
        raise
