"""From our format into another."""

import collections
from typing import TYPE_CHECKING, Any, Literal

from weft_orbax.convert.formats import open_any
from weft_orbax.convert.subtree import Subtree
from weft_orbax.convert.to_safetensors import write_safetensors
from weft_orbax.core import casts, dtypes
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import Options
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.errors import MismatchError, UnsupportedError, storage_errors
from weft_orbax.storage import PathLike

if TYPE_CHECKING:
    from weft_orbax.core.mapping import Mapping

MAX_FILE_BYTES = 5_000_000_000


def export_checkpoint(
    source: PathLike,
    destination: PathLike,
    *,
    format: Literal["safetensors", "orbax"] = "safetensors",
    select: str | None = None,
    mapping: "Mapping | None" = None,
    dtype: str | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
    allow_pickle: bool = False,
    **options: Any,
) -> Stats:
    """Writes a checkpoint as safetensors or for stock Orbax. It is atomic, and replaces nothing.

    The subtree `select` is taken first, then `mapping` is applied, then floats become `dtype`.
    """
    chosen = Options.of(options)
    if format not in ("safetensors", "orbax"):
        raise UnsupportedError(f"format must be 'safetensors' or 'orbax', not {format!r}")
    if dtype is not None and not (dtype in dtypes.ITEMSIZE and dtypes.is_float(dtype)):
        raise UnsupportedError(f"dtype must name a float type such as 'bfloat16', not {dtype!r}")
    if not isinstance(max_file_bytes, int) or max_file_bytes < 1:
        raise UnsupportedError(f"the size of a file must be 1 byte or more, not {max_file_bytes!r}")
    opened = open_any(source, chosen, allow_pickle)
    if select is not None:
        opened = Subtree(opened, select)
    if mapping is not None:
        opened = mapping.apply(opened)
    for name, count in collections.Counter(leaf.name for leaf in opened.leaves).items():
        if count > 1:
            raise MismatchError(
                f"{opened.path}: {name}: {count} leaves have this name, and {format} can't tell "
                "them apart; select a subtree that holds one"
            )
    targets = {
        leaf: dtype if dtype and dtypes.is_float(leaf.dtype) else leaf.dtype
        for leaf in opened.leaves
        if isinstance(leaf, ArrayInfo)
    }
    casts.log_narrowing(targets.items(), opened.path)
    meter = Meter(chosen.progress)
    meter.expect(sum(a.nbytes // a.itemsize * dtypes.ITEMSIZE[to] for a, to in targets.items()))
    with storage_errors(f"exporting to {destination}"):
        if format == "orbax":
            from weft_orbax.convert.to_orbax import write_orbax

            write_orbax(opened, targets, chosen.folder(destination), chosen, meter)
        else:
            write_safetensors(opened, targets, destination, max_file_bytes, chosen, meter)
    return meter.stats
