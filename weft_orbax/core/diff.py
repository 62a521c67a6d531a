"""Comparing two checkpoints by content, whatever meshes and frameworks saved them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from weft_orbax.core import buffers, casts, dtypes, geometry, values
from weft_orbax.core.geometry import Box
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.matching import Matcher, is_empty
from weft_orbax.core.options import MIB
from weft_orbax.core.read import Reader
from weft_orbax.core.source import Request, Source
from weft_orbax.core.stats import Meter
from weft_orbax.errors import UnsupportedError

_BATCH_BYTES = 64 * MIB
_RUN = 1 << 18  # Elements that are widened to doubles at once.


@dataclasses.dataclass(frozen=True)
class Difference:
    kind: Literal["added", "removed", "changed"]
    name: str
    old: Leaf | None
    new: Leaf | None
    elements: int | None = None
    """How many differ, for arrays of one shape: in their bits, or across dtypes in their value."""
    largest: float | None = None
    """The largest absolute difference. NaN if a differing element is NaN on either side."""


def diff(old: Source, new: Source, meter: Meter) -> list[Difference]:
    """Leaves are paired by keys, or else by dotted name. Tiles with equal ids aren't read."""
    matches = Matcher(new.leaves, new.path).match([leaf.path for leaf in old.leaves])
    pairs = list(zip(old.leaves, matches))
    meter.expect(sum(a.nbytes for a, b in pairs if isinstance(a, ArrayInfo) and _fits(a, b)))
    found = []
    for a, b in pairs:
        if b is None:
            found += [] if is_empty(a) else [Difference("removed", a.name, a, None)]
        elif isinstance(a, ArrayInfo) and isinstance(b, ArrayInfo) and _fits(a, b):
            elements, largest = _compare(old, a, new, b, meter)
            if elements or a.dtype != b.dtype or a.prng != b.prng:
                found.append(Difference("changed", a.name, a, b, elements, largest))
        elif not _same_value(a, b):
            found.append(Difference("changed", a.name, a, b))
    paired = set(matches)
    added = [leaf for leaf in new.leaves if leaf not in paired and not is_empty(leaf)]
    return found + [Difference("added", leaf.name, None, leaf) for leaf in added]


def _numeric(array: ArrayInfo) -> np.dtype | None:
    try:
        return dtypes.numpy_dtype(array.dtype, array.name)
    except UnsupportedError:
        return None


def _fits(a: ArrayInfo, b: Leaf | None) -> bool:
    """Whether the two can be compared element by element."""
    if not isinstance(b, ArrayInfo) or a.shape != b.shape:
        return False
    return a.dtype == b.dtype or (_numeric(a) is not None and _numeric(b) is not None)


def _same_value(a: Leaf, b: Leaf) -> bool:
    if not (isinstance(a, Value) and isinstance(b, Value)):
        return False
    if is_empty(a) and is_empty(b):
        return True
    if isinstance(a.value, set | frozenset):
        return type(a.value) is type(b.value) and a.value == b.value
    return values.encode(a.value, a.name) == values.encode(b.value, b.name)


def _compare(
    old: Source, a: ArrayInfo, new: Source, b: ArrayInfo, meter: Meter
) -> tuple[int, float | None]:
    elements, largest, unread = 0, 0.0, a.nbytes
    for boxes in _batches(_doubtful(old, a, new, b), _BATCH_BYTES // max(a.itemsize, b.itemsize)):
        for x, y in zip(_read(old, a, boxes, meter), _read(new, b, boxes, meter)):
            for start in range(0, x.size, _RUN):
                count, most = _measure(x[start : start + _RUN], a, y[start : start + _RUN], b)
                elements, largest = elements + count, float(np.maximum(largest, most))
            unread -= x.nbytes
            meter.count(raw=x.nbytes)
    meter.count(raw=unread, shared=unread)
    return elements, None if _numeric(a) is None else largest


def _doubtful(old: Source, a: ArrayInfo, new: Source, b: ArrayInfo) -> list[Box]:
    """The boxes that the tiles' ids don't show to be equal."""
    if not a.nbytes:
        return []
    if isinstance(old, Reader) and isinstance(new, Reader) and a.dtype == b.dtype:
        ids = {box: stored.id for box, stored in new.tiles(b)}
        return sorted(box for box, stored in old.tiles(a) if ids.get(box) != stored.id)
    return list(geometry.slabs(a.shape, _BATCH_BYTES // max(a.itemsize, b.itemsize)))


def _batches(boxes: list[Box], most: int) -> Iterator[list[Box]]:
    batch: list[Box] = []
    size = 0
    for box in boxes:
        count = math.prod(geometry.shape_of(box))
        if batch and size + count > most:
            yield batch
            batch, size = [], 0
        batch.append(box)
        size += count
    if batch:
        yield batch


def _read(source: Source, array: ArrayInfo, boxes: list[Box], meter: Meter) -> list[np.ndarray]:
    outs = buffers.allocate([(geometry.shape_of(box), array.carrier) for box in boxes], source.path)
    reading = Meter()
    source.read([Request(array, box, out) for box, out in zip(boxes, outs)], reading)
    meter.count(read=reading.stats.read_bytes)
    return [out.reshape(-1) for out in outs]


def _measure(x: np.ndarray, a: ArrayInfo, y: np.ndarray, b: ArrayInfo) -> tuple[int, float]:
    """How many of the elements differ, and by how much at most."""
    if a.dtype == b.dtype:
        differing = x != y
        x, y = x[differing], y[differing]
    old, new = _numeric(a), _numeric(b)
    if old is None or new is None or not x.size:
        return x.size, 0.0
    x, y = x.view(old), y.view(new)
    if old == new and old.kind in "iu":  # Exactly: doubles would drop the low bits of an int64.
        return x.size, float(dtypes.bits(np.maximum(x, y) - np.minimum(x, y)).max())
    wide = np.dtype(complex if "c" in (old.kind, new.kind) else float)
    x, y = casts.convert(x, wide), casts.convert(y, wide)
    if old != new:
        differing = (x != y) & ((x == x) | (y == y))
        x, y = x[differing], y[differing]
    with np.errstate(all="ignore"):
        return x.size, float(np.abs(x - y).max(initial=0))
