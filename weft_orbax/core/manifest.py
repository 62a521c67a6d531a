"""The root of a manifest: its schema, and the checks that it passes before anything uses it."""

import collections
import itertools
import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from weft_orbax.core import dtypes, envelope, geometry, names, tree, values
from weft_orbax.core.geometry import Layout
from weft_orbax.core.leaves import ArrayInfo, Leaf, Origin, Sharding, Value
from weft_orbax.errors import CorruptError, NotFoundError, storage_errors
from weft_orbax.storage import Folder

MAX_ARRAY_BYTES = 1 << 44
MAX_AXES = 32
MAX_ARRAY_TILES = 1 << 28
MIN_TILE_RECORD = 52

Count = Annotated[int, msgspec.Meta(ge=0)]
StoredPath = Annotated[tree.Path, msgspec.Meta(max_length=tree.MAX_DEPTH)]


class _Entry(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    pass


class ArrayEntry(_Entry, frozen=True, tag="array"):
    path: StoredPath
    dtype: str
    planes: Literal[1, 2, 4, 8]
    layout: Count
    origin: Origin
    sharding: Count | None
    prng: str | None


class ValueEntry(_Entry, frozen=True, tag="value"):
    path: StoredPath
    data: bytes


class PartEntry(_Entry, frozen=True):
    length: Annotated[int, msgspec.Meta(ge=0, le=envelope.MAX_BYTES)]
    checksum: bytes


class StoreEntry(_Entry, frozen=True):
    id: names.Id
    root: Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]*\Z")]


class Root(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    save: names.Id
    leaves: list[ArrayEntry | ValueEntry]
    layouts: list[Layout]
    shardings: list[Sharding]
    parts: list[PartEntry]
    store: StoreEntry | None
    fingerprint: str | None
    metadata: bytes


def read_root(folder: Folder) -> Root:
    """The root as stored. Call `validate` before trusting its geometry."""
    with storage_errors(f"reading {folder.path}"):
        root = envelope.load(folder, names.ROOT, Root)
    if root is None:
        raise NotFoundError(
            f"{folder.path}: no checkpoint here ({names.ROOT} is missing, as it is until a save "
            "has finished)"
        )
    return root


def validate(root: Root, where: str) -> list[int]:
    """Raises unless the root is sound. Gives the number of tiles that each part must hold."""
    if (clash := tree.first_clash(entry.path for entry in root.leaves)) is not None:
        raise CorruptError(f"{where}: {tree.dotted(clash)}: two leaves claim this place")
    cases = {(e.dtype, e.planes, e.layout, e.sharding): e for e in reversed(_arrays(root))}
    for entry in cases.values():
        if fault := _array_fault(root, entry):
            raise CorruptError(f"{where}: {tree.dotted(entry.path)}: {fault}")
    tiles = tiles_per_part(root)
    for rank, part in enumerate(root.parts):
        if tiles[rank] * MIN_TILE_RECORD > part.length:
            largest = max(_arrays(root), key=lambda e: math.prod(root.layouts[e.layout].shape))
            raise CorruptError(
                f"{where}: {tree.dotted(largest.path)}: the arrays have more tiles than index "
                f"part {rank} has room for"
            )
    return tiles


def tiles_per_part(root: Root) -> list[int]:
    tiles = np.zeros(len(root.parts))
    for position, uses in collections.Counter(entry.layout for entry in _arrays(root)).items():
        layout = root.layouts[position]
        np.add.at(tiles, layout.owner_grid.ravel(), uses * layout.tiles_per_shard())
    return tiles.astype(int).tolist()


def _arrays(root: Root) -> list[ArrayEntry]:
    return [entry for entry in root.leaves if isinstance(entry, ArrayEntry)]


def _array_fault(root: Root, entry: ArrayEntry) -> str | None:
    if entry.dtype not in dtypes.ITEMSIZE:
        return f"unknown dtype {entry.dtype[:40]!r}"
    if entry.planes not in (1, dtypes.word_size(entry.dtype)):
        return f"{entry.dtype} can't have {entry.planes} planes"
    if entry.layout >= len(root.layouts):
        return "its layout is missing"
    if entry.sharding is not None and entry.sharding >= len(root.shardings):
        return "its sharding is missing"
    return layout_fault(root.layouts[entry.layout], dtypes.ITEMSIZE[entry.dtype], len(root.parts))


def layout_fault(layout: Layout, itemsize: int, parts: int) -> str | None:
    """Why the layout can't be stored or read, if it can't."""
    if len(layout.bounds) > MAX_AXES:
        return f"it has more than {MAX_AXES} axes"
    if any(not cuts or cuts[0] != 0 for cuts in layout.bounds):
        return "its shards leave a hole"
    if any(a >= b for cuts in layout.bounds for a, b in itertools.pairwise(cuts)):
        return "its shards overlap"
    if math.prod(max(length, 1) for length in layout.shape) * itemsize > MAX_ARRAY_BYTES:
        return f"its shape {list(layout.shape)} is over the limit of 16 TiB"
    if len(layout.cell) != len(layout.bounds) or not all(
        0 < side <= MAX_ARRAY_BYTES for side in layout.cell
    ):
        return "its grid doesn't fit its shape"
    largest = geometry.tile_elements(layout.cell, geometry.widest(layout.bounds))
    if largest * itemsize > geometry.MAX_TILE_BYTES:
        return "its tiles are over the limit of 4 MiB"
    if len(layout.owners) != 4 * math.prod(len(cuts) - 1 for cuts in layout.bounds):
        return "its shards leave a hole or overlap: their number doesn't match their boundaries"
    if layout.owners and layout.owner_grid.max() >= parts:
        return "its shards leave a hole: one belongs to no index part"
    if layout.tiles_per_shard().sum() > MAX_ARRAY_TILES:
        return f"it has more than {MAX_ARRAY_TILES} tiles"
    return None


def leaves_of(root: Root, where: str) -> list[Leaf]:
    return [
        Value(entry.path, values.decode(entry.data, f"{where}: {tree.dotted(entry.path)}"))
        if isinstance(entry, ValueEntry)
        else ArrayInfo(
            entry.path,
            entry.dtype,
            root.layouts[entry.layout].shape,
            entry.origin,
            None if entry.sharding is None else root.shardings[entry.sharding],
            entry.prng,
        )
        for entry in root.leaves
    ]
