"""Saving and opening checkpoints with NumPy alone."""

from typing import Any

import msgspec

from weft_orbax.core import leaves
from weft_orbax.core.checkpoint import Array, Checkpoint
from weft_orbax.core.commit import Destination
from weft_orbax.core.options import Options
from weft_orbax.core.save import save_leaves
from weft_orbax.core.stats import Stats
from weft_orbax.core.tree import flatten
from weft_orbax.errors import located
from weft_orbax.sources import open_source
from weft_orbax.storage import PathLike


def open(path: PathLike, *, mapping: Any = None, **options: Any) -> Checkpoint:
    """Opens the checkpoint at `path`. No array data is read until it is asked for."""
    chosen = Options.of(options)
    source = open_source(path, chosen)
    return Checkpoint(source if mapping is None else mapping.apply(source), chosen)


def save(
    path: PathLike, tree: Any, *, overwrite: bool = False, metadata: Any = None, **options: Any
) -> Stats:
    """Saves a tree of arrays and plain values, atomically. It is durable when this returns."""
    to = Destination(path, Options.of(options))
    if not overwrite:
        to.refuse_overwrite("pass overwrite=True to replace it")
    with located(to.final.path):
        flat = [
            (msgspec.structs.replace(leaf.info, path=keys), leaf)
            if isinstance(leaf, Array)
            else leaves.host_leaf(keys, leaf)
            for keys, leaf in flatten(tree)
        ]
    return save_leaves(to, flat, metadata)
