"""Where files live. The core sees only `Folder`."""

import os
import re

from weft_orbax.errors import UnsupportedError
from weft_orbax.storage.bucket import open_bucket
from weft_orbax.storage.folder import Bytes, Folder, NewFile, Stat
from weft_orbax.storage.local import LocalFolder

__all__ = ["Bytes", "Folder", "NewFile", "PathLike", "Stat", "open_folder"]

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")


def open_folder(path: PathLike, timeout: float | None = None) -> Folder:
    """The folder at `path`, which need not exist. `timeout` bounds each request to a bucket."""
    # `str` first: some classes of cloud paths download the object when asked for an fspath.
    text = str(path) if _URL.match(str(path)) else os.fspath(path)
    if text.startswith(("gs://", "s3://")):
        return open_bucket(text, timeout)
    if _URL.match(text):
        raise UnsupportedError(f"{text}: only local paths, gs:// and s3:// are supported")
    if text.startswith(("gs:/", "s3:/")):
        raise UnsupportedError(
            f"{text}: this URL has lost a slash, as in pathlib.Path; pass a str or an epath.Path"
        )
    return LocalFolder(os.path.realpath(os.path.expanduser(text)))
