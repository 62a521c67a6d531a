"""Arrays made from stored ones, which turn a request for a box into requests for stored boxes.

Each operation moves the box and takes a view of `out`, so the data goes from a tile straight to
its place. What no view can express becomes a `Detour` through temporaries.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weft_orbax.core import dtypes, geometry
from weft_orbax.core.geometry import Box, Index, Shape
from weft_orbax.core.leaves import ArrayInfo, describe
from weft_orbax.core.source import Cast, Request
from weft_orbax.errors import MismatchError

_SLAB_BYTES = 4 << 20
_SHORTEST_ROW = 1 << 13
"""In elements. A request for each shorter row would cost more than copying them all twice."""


class Detour(NamedTuple):
    """Asks for `compute(*inputs)[pick]`, cast, to be put in `out`. All are viewed as bits."""

    inputs: "tuple[tuple[Lazy, Box], ...]"
    compute: Callable[..., np.ndarray]
    pick: Index
    out: np.ndarray
    cast: Cast | None


Steps = Iterator[Request | Detour]


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    shape: Shape
    dtype: str
    stored: tuple[ArrayInfo, ...]
    """The arrays that it is made from."""
    route: Callable[[Box, np.ndarray, Cast | None], Steps]
    """Takes what a `Request` holds, for a box that isn't empty."""

    def __str__(self) -> str:
        return f"{self.stored[0].name} as {describe(self.dtype, self.shape)}"


def _splice(items: tuple, axis: int, count: int, *new: object) -> tuple:
    return (*items[:axis], *new, *items[axis + count :])


def _at(out: np.ndarray, axis: int, index: int | slice) -> np.ndarray:
    where: Index = (*[slice(None)] * axis, index, ...)
    return out[where]


def _origins(arrays: Sequence[Lazy]) -> tuple[ArrayInfo, ...]:
    return tuple(dict.fromkeys(info for array in arrays for info in array.stored))


def _require_alike(arrays: Sequence[Lazy], doing: str, but: int | None = None) -> None:
    def form(array: Lazy) -> object:
        return array.dtype, [None if axis == but else n for axis, n in enumerate(array.shape)]

    for array in arrays[1:]:
        if form(array) != form(arrays[0]):
            raise MismatchError(f"can't {doing} {arrays[0]} and {array}")


def stored(info: ArrayInfo) -> Lazy:
    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        yield Request(info, box, out, cast)

    return Lazy(info.shape, info.dtype, (info,), route)


def transpose(array: Lazy, order: Sequence[int]) -> Lazy:
    back = [order.index(axis) for axis in range(len(order))]

    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        return array.route(tuple([box[axis] for axis in back]), out.transpose(back), cast)

    return dataclasses.replace(array, shape=tuple(array.shape[axis] for axis in order), route=route)


def stack(arrays: Sequence[Lazy], axis: int = 0) -> Lazy:
    _require_alike(arrays, "stack")

    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        for position, array in enumerate(arrays[slice(*box[axis])]):
            yield from array.route(_splice(box, axis, 1), _at(out, axis, position), cast)

    shape = _splice(arrays[0].shape, axis, 0, len(arrays))
    return Lazy(shape, arrays[0].dtype, _origins(arrays), route)


def take(array: Lazy, position: int, axis: int = 0) -> Lazy:
    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        inner = _splice(box, axis, 0, (position, position + 1))
        return array.route(inner, np.expand_dims(out, axis), cast)

    return dataclasses.replace(array, shape=_splice(array.shape, axis, 1), route=route)


def join(arrays: Sequence[Lazy], axis: int) -> Lazy:
    _require_alike(arrays, "join", but=axis)

    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        (start, stop), base = box[axis], 0
        for array in arrays:
            low, high = max(start, base), min(stop, base + array.shape[axis])
            if low < high:
                inner = _splice(box, axis, 1, (low - base, high - base))
                yield from array.route(
                    inner, _at(out, axis, slice(low - start, high - start)), cast
                )
            base += array.shape[axis]

    shape = _splice(arrays[0].shape, axis, 1, sum(array.shape[axis] for array in arrays))
    return Lazy(shape, arrays[0].dtype, _origins(arrays), route)


def narrow(array: Lazy, axis: int, start: int, stop: int) -> Lazy:
    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        low, high = box[axis]
        return array.route(_splice(box, axis, 1, (start + low, start + high)), out, cast)

    return dataclasses.replace(
        array, shape=_splice(array.shape, axis, 1, stop - start), route=route
    )


def flatten(array: Lazy, axis: int) -> Lazy:
    """Makes one axis of `axis` and the next."""
    rows, width = array.shape[axis : axis + 2]

    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        start, stop = box[axis]
        low = start
        # The end of a row, then whole rows, then the start of a row.
        while low < stop:
            row, column = divmod(low, width)
            columns = min(width - column, stop - low)
            count = (stop - low) // width if columns == width else 1
            piece = _at(out, axis, slice(low - start, low - start + count * columns))
            inner = _splice(box, axis, 1, (row, row + count), (column, column + columns))
            yield from array.route(inner, piece.reshape(geometry.shape_of(inner)), cast)
            low += count * columns

    return dataclasses.replace(
        array, shape=_splice(array.shape, axis, 2, rows * width), route=route
    )


def unflatten(array: Lazy, axis: int, rows: int, width: int) -> Lazy:
    """Makes two axes of `axis`."""

    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        (first, last), (start, stop) = box[axis : axis + 2]
        even = width == 1 or out.strides[axis] == width * out.strides[axis + 1]
        widened = _splice(box, axis + 1, 1, (0, width))
        if last - first == 1 or (box == widened and even):
            inner = _splice(box, axis, 2, (first * width + start, (last - 1) * width + stop))
            yield from array.route(inner, out.reshape(geometry.shape_of(inner)), cast)
        elif math.prod(geometry.shape_of(widened)) >= _SHORTEST_ROW * (last - first):
            for row in range(first, last):
                inner = _splice(box, axis, 2, (row * width + start, row * width + stop))
                yield from array.route(inner, _at(out, axis, row - first), cast)
        else:
            yield from _in_slabs([result], np.asarray, widened, box, out, cast)

    result = dataclasses.replace(
        array, shape=_splice(array.shape, axis, 1, rows, width), route=route
    )
    return result


def tie(arrays: Sequence[Lazy], where: str) -> Lazy:
    """The one value of arrays that must be equal. What is read of them is compared."""
    _require_alike(arrays, "tie")

    def agreed(*blocks: np.ndarray) -> np.ndarray:
        for array, block in zip(arrays[1:], blocks[1:]):
            if not np.array_equal(block, blocks[0]):
                raise MismatchError(
                    f"{where}: tied to both {arrays[0].stored[0].name} and "
                    f"{array.stored[0].name}, which differ; drop one of them"
                )
        return blocks[0]

    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        return _in_slabs(arrays, agreed, box, box, out, cast)

    return dataclasses.replace(arrays[0], stored=_origins(arrays), route=route)


def computed(
    array: Lazy, function: Callable[[np.ndarray], np.ndarray], shape: Shape, dtype: str
) -> Lazy:
    """What `function` makes of the bits of the whole array."""
    inputs = ((array, geometry.whole(array.shape)),)

    def route(box: Box, out: np.ndarray, cast: Cast | None) -> Steps:
        yield Detour(inputs, function, geometry.within(box, geometry.whole(shape)), out, cast)

    return Lazy(shape, dtype, array.stored, route)


def _in_slabs(
    arrays: Sequence[Lazy],
    compute: Callable[..., np.ndarray],
    region: Box,
    box: Box,
    out: np.ndarray,
    cast: Cast | None,
) -> Steps:
    """Fills `box` from `compute` of the arrays, over a `region` that holds it."""
    most = _SLAB_BYTES // dtypes.ITEMSIZE[arrays[0].dtype]
    for offsets in geometry.slabs(geometry.shape_of(region), most):
        slab = tuple([(base + a, base + b) for (a, b), (base, _) in zip(offsets, region)])
        if (part := geometry.intersect(slab, box)) is not None:
            inputs = tuple([(array, slab) for array in arrays])
            place = out[geometry.within(part, box)]
            yield Detour(inputs, compute, geometry.within(part, slab), place, cast)
