"""A rule's `axes`, such as "(heads d) e -> e heads d": parsing them, and rearranging by them."""

import math
import re
from collections.abc import Mapping, Sequence

from weft_orbax.core.mapping import lazy
from weft_orbax.core.mapping.lazy import Lazy
from weft_orbax.errors import MismatchError, UnsupportedError

Side = tuple[tuple[str, ...], ...]
"""For each axis of an array, the names of its factors, slowest first. An axis of 1 has none."""

REST = "..."
_NAME = r"[A-Za-z_]\w*+"
_AXIS = re.compile(rf"{_NAME}|\.\.\.|1\b|\((?:\s*{_NAME})*\s*\)")


def parse(text: str) -> tuple[Side, Side]:
    sides = text.split("->")
    if len(sides) != 2 or any(_AXIS.sub(" ", side).strip() for side in sides):
        raise UnsupportedError(f"axes {text!r} should read like '(heads d) e -> e heads d'")
    left, right = (
        tuple(
            () if axis == "1" else tuple(axis.strip("()").split()) for axis in _AXIS.findall(side)
        )
        for side in sides
    )
    return left, right


def factors(side: Side) -> list[str]:
    return [name for axis in side for name in axis]


def rearrange(array: Lazy, left: Side, right: Side, sizes: Mapping[str, int]) -> Lazy:
    """`left` and `right` have the same factors."""
    if left == right == ((REST,),):
        return array
    rest = [(f".{n}",) for n in range(len(array.shape) - len(left) + 1)]
    left, right = _spelled_out(left, rest), _spelled_out(right, rest)
    if len(left) != len(array.shape):
        raise MismatchError(f"{array} doesn't have {len(left)} axes")
    lengths = [_lengths(axis, n, sizes, array) for axis, n in zip(left, array.shape)]
    # From the last axis to the first, so that those still to come keep their positions.
    for axis, own in reversed(list(enumerate(lengths))):
        if not own:
            array = lazy.take(array, 0, axis)
        for count in range(len(own) - 1, 0, -1):
            array = lazy.unflatten(array, axis, math.prod(own[:count]), own[count])
    array = lazy.transpose(array, [factors(left).index(name) for name in factors(right)])
    for axis, names in enumerate(right):
        if not names:
            array = lazy.stack([array], axis)
        for _ in names[1:]:
            array = lazy.flatten(array, axis)
    return array


def _spelled_out(side: Side, rest: Sequence[tuple[str, ...]]) -> Side:
    return tuple(each for axis in side for each in (rest if axis == (REST,) else [axis]))


def _lengths(names: Sequence[str], length: int, sizes: Mapping[str, int], array: Lazy) -> list[int]:
    """The length of each factor of one axis."""
    unknown = [name for name in names if name not in sizes]
    if len(unknown) > 1:
        raise MismatchError(f"`sizes` must give all but one of {', '.join(unknown)}")
    inferred = length // math.prod(sizes.get(name, 1) for name in names)
    lengths = [sizes.get(name, inferred) for name in names]
    if math.prod(lengths) != length:
        wanted = " x ".join(f"{name}={sizes[name]}" if name in sizes else name for name in names)
        raise MismatchError(f"{array} has an axis of {length} where {wanted or 1} should be")
    return lengths
