"""Boxes, and the grids that cut an array into shards and tiles."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""An index domain: a half-open range on each axis."""
Bounds = tuple[tuple[int, ...], ...]
"""For each axis, the rising positions where it is cut, from 0 to its length."""
Index = tuple[Any, ...]
"""A slice for each axis and then `...`, which makes NumPy give a view even of a 0-d array."""

MAX_TILE_BYTES = 4 << 20
_TILE_ELEMENTS = 1 << 20
_TILE_SIDE = 1024
_THIN_TILE_BYTES = 256 << 10


def whole(shape: Shape) -> Box:
    return tuple([(0, length) for length in shape])


def shape_of(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def box_of(index: Sequence[slice], shape: Shape) -> Box:
    return tuple([part.indices(length)[:2] for part, length in zip(index, shape)])


def intersect(a: Box, b: Box) -> Box | None:
    """None if they share no element."""
    box = tuple([(max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b)])
    return box if all(start < stop for start, stop in box) else None


def within(box: Box, outer: Box) -> Index:
    """Picks `box` out of an array that holds `outer`."""
    return (*[slice(a - base, b - base) for (a, b), (base, _) in zip(box, outer)], ...)


def slabs(shape: Shape, most: int) -> Iterator[Box]:
    """Boxes of at most `most` elements that follow each other in an array's row-major order."""
    if math.prod(shape) <= most:
        yield whole(shape)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    # A power of two, so that few tiles are cut and read twice.
    step = 1 << ((most // math.prod(shape[axis + 1 :])).bit_length() - 1)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            span = (start, min(start + step, shape[axis]))
            yield (*((i, i + 1) for i in outer), span, *whole(shape[axis + 1 :]))


def widest(bounds: Bounds) -> Shape:
    """The longest extent of a shard on each axis."""
    return tuple(max((b - a for a, b in itertools.pairwise(cuts)), default=0) for cuts in bounds)


def tile_elements(cell: Sequence[int], extent: Shape) -> int:
    return math.prod(map(min, cell, extent))


def choose_cell(bounds: Bounds, itemsize: int) -> Shape:
    """The cell of an array's grid: near-square over the last two axes, whatever the sharding.

    Sides are powers of two or whole axes, so that they line up with the usual shard boundaries.
    """
    shape = [max(cuts[-1], 1) for cuts in bounds]
    budget = min(_TILE_ELEMENTS, MAX_TILE_BYTES // itemsize)
    cell = [1] * len(shape)
    if shape:
        cell[-1] = shape[-1] if shape[-1] < 2 * _TILE_SIDE else _TILE_SIDE
    for axis in [*range(len(shape) - 2, -1, -1), -1] if shape else []:
        room = budget // (math.prod(cell) // cell[axis])
        cell[axis] = shape[axis] if shape[axis] <= room else 1 << (room.bit_length() - 1)
    extent = widest(bounds)
    for axis in reversed(range(len(shape))):
        while cell[axis] < extent[axis] and (
            0 < tile_elements(cell, extent) * itemsize < _THIN_TILE_BYTES
        ):
            cell[axis] *= 2
    return tuple(cell)


class Overlap(NamedTuple):
    """A tile that meets a box."""

    number: int
    """The tile's row-major position among its array's tiles."""
    owner: int
    box: Box
    shape: Shape
    size: int
    in_tile: Index
    in_box: Index


class Layout(msgspec.Struct, frozen=True, array_like=True, dict=True, forbid_unknown_fields=True):
    """Where an array's shards and tiles are cut, and which index part holds each shard."""

    bounds: Bounds
    cell: Shape
    owners: bytes
    """A little-endian uint32 for each shard, in row-major order."""

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple([cuts[-1] for cuts in self.bounds])

    @functools.cached_property
    def owner_grid(self) -> np.ndarray:
        return np.frombuffer(self.owners, "<u4").reshape([len(cuts) - 1 for cuts in self.bounds])

    @functools.cached_property
    def _off_grid(self) -> list[list[int]]:
        """For each axis, the shard boundaries that cut a cell in two."""
        axes = zip(self.bounds, self.cell)
        return [[cut for cut in cuts[:-1] if cut % side] for cuts, side in axes]

    def shards(self) -> list[tuple[Box, int]]:
        """Each shard's index domain and owner."""
        boxes = itertools.product(*map(itertools.pairwise, self.bounds))
        return list(zip(boxes, self.owner_grid.ravel().tolist()))

    def tiles_per_shard(self) -> np.ndarray:
        """In row-major order. It lists no tiles, so it is safe on a layout of any size."""
        if not self.owners:
            return np.zeros(0)
        counts = np.ones(1)
        for cuts, side in zip(map(np.array, self.bounds), self.cell):
            counts = np.outer(counts, -(-cuts[1:] // side) - cuts[:-1] // side).ravel()
        return counts

    def owners_of(self, box: Box) -> set[int]:
        """The index parts that hold some of `box`, which isn't empty."""
        spans = [slice(*_span(cuts, *limits)) for cuts, limits in zip(self.bounds, box)]
        index: Index = (*spans, ...)
        return set(self.owner_grid[index].ravel().tolist())

    def overlaps(self, box: Box) -> list[Overlap]:
        """The tiles that meet `box`, in row-major order."""
        if 0 in shape_of(box):
            return []
        found: list[tuple[int, int, Box, Shape, Index, Index]] = [(0, 0, (), (), (), ())]
        for bounds, side, extra, (start, stop) in zip(self.bounds, self.cell, self._off_grid, box):
            steps = []
            low, position = start, start // side + bisect.bisect_right(extra, start)
            while low < stop:
                shard, corner = bisect.bisect_right(bounds, low) - 1, low - low % side
                a, b = max(corner, bounds[shard]), min(corner + side, bounds[shard + 1])
                high = min(b, stop)
                slices = slice(low - a, high - a), slice(low - start, high - start)
                steps.append((position, shard, (a, b), b - a, *slices))
                low, position = high, position + 1
            tiles, shards = -(-bounds[-1] // side) + len(extra), len(bounds) - 1
            found = [
                (t * tiles + dt, s * shards + ds, (*b, db), (*n, dn), (*i, di), (*j, dj))
                for t, s, b, n, i, j in found
                for dt, ds, db, dn, di, dj in steps
            ]
        owner = self.owner_grid.item
        return [
            Overlap(tile, owner(shard), where, shape, math.prod(shape), (*i, ...), (*j, ...))
            for tile, shard, where, shape, i, j in found
        ]


def _span(cuts: Sequence[int], start: int, stop: int) -> tuple[int, int]:
    """The range of intervals between `cuts` that meet [start, stop)."""
    return bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop)
