"""Opening whatever a path holds. Every adapter reads through here."""

import re

from weft_orbax.core import names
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
            if not found and (inside := _inside(folder, depth=2)):
                raise NotFoundError(
                    f"{folder.path}: no checkpoint here, but there are some inside it; open "
                    + " or ".join(inside[:_MOST_HINTS])
                ) from None
        if not found:
            raise
        source = SafetensorsSource(*found, options)
    check_fingerprint(source, options.fingerprint)
    return source


def natural(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts step 9 before step 10."""
    parts = re.split(r"0*([0-9]+)", name)
    return [(len(part), part) if position % 2 else part for position, part in enumerate(parts)]


def _inside(folder: Folder, depth: int) -> list[str]:
    """A few checkpoints in a step or a run, the latest first. It looks at few directories."""
    found = []
    for name in sorted(folder.list().folders, key=natural, reverse=True)[:_MOST_HINTS]:
        child = folder.child(name)
        if "-tmp" in name:
            continue
        if child.stat(names.ROOT):
            found.append(child.path)
        elif depth > 1:
            found += _inside(child, depth - 1)
    return found
