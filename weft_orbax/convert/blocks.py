"""Reading a whole source in batches of blocks, through one buffer."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from weft_orbax.core import buffers, casts, dtypes, geometry
from weft_orbax.core.geometry import Box, Shape
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import MIB, Options
from weft_orbax.core.source import Request, Source
from weft_orbax.core.stats import Meter

_ALIGNMENT = 16


class Block(NamedTuple):
    array: ArrayInfo
    box: Box
    dtype: str
    """What the elements are to be cast to."""

    @property
    def nbytes(self) -> int:
        return math.prod(geometry.shape_of(self.box)) * dtypes.ITEMSIZE[self.dtype]


def budget(options: Options) -> int:
    return min(options.memory // 2, 128 * MIB)


def bands(shape: Shape, cell: Shape, most: int) -> Iterator[Box]:
    """Boxes of whole cells that cover an array, each of one cell or at most `most` elements."""
    if 0 in shape:
        return
    counts = tuple(-(-length // side) for length, side in zip(shape, cell))
    for cells in geometry.slabs(counts, max(most // geometry.tile_elements(cell, shape), 1)):
        yield tuple((a * side, min(b * side, n)) for (a, b), side, n in zip(cells, cell, shape))


def read_batches(
    source: Source, blocks: Iterable[Block], most: int, meter: Meter
) -> Iterator[list[tuple[Block, np.ndarray]]]:
    """The blocks with their bits, in order, about `most` bytes at a time.

    Each batch overwrites the last. The buffer grows if one block needs more.
    """
    room = np.empty(0, np.uint8)
    for batch in _grouped(blocks, most):
        if (needed := max(_padded(batch[0]), most)) > len(room):
            (room,) = buffers.allocate([((needed,), room.dtype)], source.path)
        requests, offset = [], 0
        for block in batch:
            carrier = dtypes.CARRIER[dtypes.ITEMSIZE[block.dtype]]
            out = np.ndarray(geometry.shape_of(block.box), carrier, room, offset)
            cast = casts.choose(block.array, block.dtype, source.path, explicit=True)
            requests.append(Request(block.array, block.box, out, cast))
            offset += _padded(block)
        # A meter of its own, as progress is the writer's to report.
        reading = Meter()
        with meter.phase("read"):
            source.read(requests, reading)
        meter.count(read=reading.stats.read_bytes)
        yield [(block, request.out) for block, request in zip(batch, requests)]


def _padded(block: Block) -> int:
    return -(-block.nbytes // _ALIGNMENT) * _ALIGNMENT


def _grouped(blocks: Iterable[Block], most: int) -> Iterator[list[Block]]:
    batch: list[Block] = []
    size = 0
    for block in blocks:
        if batch and size + _padded(block) > most:
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += _padded(block)
    if batch:
        yield batch
