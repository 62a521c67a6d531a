"""Opening a checkpoint, and describing its leaves as DCP's metadata."""

import dataclasses
import functools

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from weft_orbax.core import marker, names, tree
from weft_orbax.core.geometry import Shape
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.mapping import Mapping
from weft_orbax.core.options import WORKER_BYTES, Options
from weft_orbax.core.source import Source
from weft_orbax.dcp import tensors
from weft_orbax.dcp.stock import StockSource
from weft_orbax.errors import UnsupportedError, storage_errors
from weft_orbax.sources import open_source
from weft_orbax.storage import PathLike

OPAQUE = torch.bits8
"""Stands in the metadata for a dtype that torch lacks."""
_SEQUENCES = ("list", "tuple")


class _ScalarMetadata(TensorStorageMetadata, BytesStorageMetadata):
    """Of a 0-d array. Being both kinds, it lets the target be a tensor or a Python number."""


def open_view(
    path: PathLike, options: Options, mapping: Mapping | None, allow_pickle: bool
) -> Source:
    if not isinstance(mapping, Mapping | None):
        raise UnsupportedError(f"mapping must be a weft.Mapping, not {type(mapping).__name__}")
    if options.memory_limit:  # The other half is for the buffers that feed devices.
        half = max(options.memory_limit // 2, WORKER_BYTES)
        options = dataclasses.replace(options, memory_limit=half)
    folder = options.folder(path)
    source: Source
    if marker.is_stock(folder):
        with storage_errors(f"reading {folder.path}"):
            if folder.stat(names.ROOT):
                raise marker.both_error(folder)
        source = StockSource(path, options, allow_pickle)
    else:
        source = open_source(path, options)
    return source if mapping is None else mapping.apply(source)


def leaves_of(source: Source) -> list[Leaf]:
    """The leaves as DCP would have cut them: a sequence of plain values is one value."""
    if any(isinstance(leaf, ArrayInfo) and leaf.origin == "torch" for leaf in source.leaves):
        return list(source.leaves)  # DCP did cut them.
    starts = {leaf: _sequence_start(leaf.path) for leaf in source.leaves}
    opened = {
        leaf.path[:depth]
        for leaf, start in starts.items()
        for depth in range(len(leaf.path) + 1 if isinstance(leaf, ArrayInfo) else start)
    }
    groups: dict[tree.Path, list[Leaf]] = {}
    for leaf, start in starts.items():
        prefixes = (leaf.path[:depth] for depth in range(start, len(leaf.path)))
        groups.setdefault(next((p for p in prefixes if p not in opened), leaf.path), []).append(
            leaf
        )
    return [
        group[0]
        if group[0].path == path
        else Value(
            path,
            tree.unflatten([(v.path, v.value) for v in group if isinstance(v, Value)], len(path)),
        )
        for path, group in groups.items()
    ]


def _sequence_start(path: tree.Path) -> int:
    """The depth from which the path runs only through sequences."""
    depth = len(path)
    while depth > 1 and path[depth - 1].kind in _SEQUENCES:
        depth -= 1
    return depth


def metadata_of(leaves: list[Leaf]) -> Metadata:
    """Each array is one chunk, so that a rank asks for just its box and the core reshards."""
    described: dict[str, STORAGE_TYPES] = {}
    mappings = {}
    # Like arrays share one description: thousands of new objects set off a full collection.
    describe = functools.cache(_describe)
    for leaf in leaves:
        name = leaf.name
        mappings[name] = tuple([k.name if k.kind in _SEQUENCES else str(k.name) for k in leaf.path])
        if isinstance(leaf, Value) or leaf.origin == "scalar":
            described[name] = BytesStorageMetadata()
        else:
            described[name] = describe(leaf.dtype, leaf.shape)
    return Metadata(described, planner_data=mappings)


def _describe(dtype: str, shape: Shape) -> TensorStorageMetadata:
    size = torch.Size(shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(shape)), size)
    kind = TensorStorageMetadata if shape else _ScalarMetadata
    return kind(TensorProperties(tensors.DTYPES.get(dtype, OPAQUE)), size, [chunk])
