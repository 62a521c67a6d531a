"""Opening a checkpoint in any format that we convert from."""

import dataclasses
import os

from weft_orbax.core import marker, names, outline
from weft_orbax.core.options import MIB, Options
from weft_orbax.core.source import Source
from weft_orbax.errors import NotFoundError, UnsupportedError, storage_errors
from weft_orbax.sources import look_inside, marked_inside, open_source
from weft_orbax.storage import PathLike


def open_any(path: PathLike, options: Options, allow_pickle: bool = False) -> Source:
    """Our format, safetensors, stock Orbax or stock DCP. Only the last imports a framework."""
    try:
        return open_source(path, options)
    except NotFoundError as error:
        not_ours = error
    folder = options.folder(path)
    with storage_errors(f"reading {folder.path}"):
        listing = folder.list()
        # Our own files without a root are a save that didn't finish, whatever lies beside them.
        if any(map(names.save_of, listing.files)):
            raise not_ours
        if outline.FILE in listing.files:
            from weft_orbax.convert.from_orbax import OrbaxSource

            return OrbaxSource(folder)
        if marker.NAME in listing.files:
            try:
                from weft_orbax.dcp.stock import StockSource
            except ImportError as cause:
                raise UnsupportedError(
                    f"{folder.path}: reading a stock DCP checkpoint needs torch ({cause}); "
                    "install weft-orbax[torch]"
                ) from cause
            # It loads as many chunks at once as fit the limit, and the caller has a buffer too.
            lean = dataclasses.replace(options, memory_limit=min(options.memory, 128 * MIB))
            return StockSource(path, lean, allow_pickle=allow_pickle)
        if inside := marked_inside(folder, [names.ROOT, outline.FILE, marker.NAME]):
            raise look_inside(folder, inside)
    if folder.remote or os.path.exists(folder.path):
        raise NotFoundError(
            f"{folder.path}: no checkpoint here: not in our format, safetensors, Orbax's or DCP's"
        )
    raise NotFoundError(f"{folder.path}: no such file or directory")
