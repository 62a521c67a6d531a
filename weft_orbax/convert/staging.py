"""Publishing files of other formats, so that a failure leaves none of them behind."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator

from weft_orbax.core import workers
from weft_orbax.errors import ExistsError
from weft_orbax.storage import Folder


def absent(folder: Folder) -> list[Folder]:
    """The folder and those above it, as far as they don't exist."""
    parent = folder.parent()
    if folder.remote or parent is None or os.path.lexists(folder.path):
        return []
    return [folder, *absent(parent)]


@contextlib.contextmanager
def pruned_on_failure(folder: Folder) -> Iterator[None]:
    """On failure, removes the empty directories that were made on the way to `folder`."""
    new = absent(folder)
    try:
        yield
    except BaseException:
        for made in new:
            made.prune()
        raise


@contextlib.contextmanager
def staged(folder: Folder, names: list[str]) -> Iterator[Folder]:
    """Gives the place to write `names`, which then appear in `folder`.

    Readers of the format must see nothing without the last name, so write that one last.
    """
    if not folder.remote and os.path.isfile(folder.path):
        raise ExistsError(f"{folder.path}: is a file, where the export needs a directory")
    listing = folder.list()
    if taken := sorted({*names} & {*listing.files, *listing.folders}):
        raise ExistsError(f"{folder.path}/{taken[0]} exists; remove it, or export elsewhere")
    with (_in_place if folder.remote else _drafted)(folder, names) as place:
        yield place


@contextlib.contextmanager
def _in_place(folder: Folder, names: list[str]) -> Iterator[Folder]:
    """A bucket can't rename, but each object appears whole or not at all."""
    try:
        yield folder
    except BaseException:
        with contextlib.suppress(OSError):
            for name in reversed(names):
                folder.delete(name)
                for below, files in folder.child(name).walk():
                    workers.request_each(below, below.delete, files)
        raise


@contextlib.contextmanager
def _drafted(folder: Folder, names: list[str]) -> Iterator[Folder]:
    """A new directory appears in one rename. One that exists gets the files one by one."""
    home = (folder.parent() if absent(folder) else None) or folder
    draft = home.child(f".weft-export-{secrets.token_hex(8)}.tmp")
    moved: list[str] = []
    with pruned_on_failure(home):
        try:
            draft.make()
            yield draft
            for below, _ in draft.walk():
                below.sync()
            if home != folder:
                os.rename(draft.path, folder.path)
            for name in names if home == folder else []:
                if os.path.lexists(written := f"{draft.path}/{name}"):
                    os.rename(written, f"{folder.path}/{name}")
                    moved.append(name)
                    folder.sync()
            home.sync()
        except BaseException:
            for name in reversed(moved):
                with contextlib.suppress(OSError):
                    os.rename(f"{folder.path}/{name}", f"{draft.path}/{name}")
            raise
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
