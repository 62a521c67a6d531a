"""Opening whatever a path holds. Every adapter reads through here."""

import re

from weft_orbax.core import marker, names, steps
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import Options
from weft_orbax.core.read import Reader
from weft_orbax.core.source import Source, check_fingerprint
from weft_orbax.errors import NotFoundError, storage_errors
from weft_orbax.safetensors import index
from weft_orbax.safetensors.source import SafetensorsSource
from weft_orbax.storage import Folder, PathLike

_MOST_HINTS = 4


def open_source(path: PathLike, options: Options) -> Source:
    """Our format, or safetensors. Raises NotFoundError if the path holds neither."""
    folder = options.folder(path)
    source: Source
    try:
        source = Reader(folder, options)
    except NotFoundError:
        with storage_errors(f"reading {folder.path}"):
            found = index.find(path, options)
            if not found and (inside := marked_inside(folder, [names.ROOT])):
                raise look_inside(folder, inside) from None
        if not found:
            raise
        source = SafetensorsSource(*found, options)
    else:
        from_dcp = any(isinstance(a, ArrayInfo) and a.origin == "torch" for a in source.leaves)
        if from_dcp and marker.is_stock(folder):
            raise marker.both_error(folder)
    check_fingerprint(source, options.fingerprint)
    return source


def look_inside(folder: Folder, inside: list[str]) -> NotFoundError:
    choices = " or ".join(inside[:_MOST_HINTS])
    return NotFoundError(f"{folder.path}: no checkpoint here, only inside it; use {choices}")


def natural(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts step 9 before step 10."""
    parts = re.split(r"0*([0-9]+)", name)
    return [(len(part), part) if position % 2 else part for position, part in enumerate(parts)]


def marked_inside(folder: Folder, marks: list[str], depth: int = 2) -> list[str]:
    """Folders in a step or a run that hold one of the files, latest first. It tries only a few."""
    found = []
    finished = [name for name in folder.list().folders if steps.DRAFT_SUFFIX not in name]
    for child in map(folder.child, sorted(finished, key=natural, reverse=True)[:_MOST_HINTS]):
        if any(map(child.stat, marks)):
            found.append(child.path)
        elif depth > 1:
            found += marked_inside(child, marks, depth - 1)
    return found
