"""Where files live. The core sees only `Folder`."""

import os

from weft_orbax.errors import UnsupportedError
from weft_orbax.storage.folder import Bytes, Folder, NewFile, Stat
from weft_orbax.storage.local import LocalFolder

__all__ = ["Bytes", "Folder", "NewFile", "PathLike", "Stat", "open_folder"]

PathLike = str | os.PathLike[str]


def open_folder(path: PathLike, timeout: float | None = None) -> Folder:
    """The folder at `path`, which need not exist. `timeout` bounds each request to a bucket."""
    text = str(path)
    if "://" in text:
        raise UnsupportedError(f"{text}: only local paths are supported")
    return LocalFolder(os.path.realpath(os.path.expanduser(text)))
