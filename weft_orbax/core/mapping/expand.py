"""Applying one rule to a checkpoint's leaves."""

import difflib
import itertools
import math
from collections.abc import Iterator, Sequence

from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.mapping import axes, lazy, patterns
from weft_orbax.core.mapping.functions import LeafFunction
from weft_orbax.core.mapping.lazy import Lazy
from weft_orbax.core.mapping.rule import Rule
from weft_orbax.errors import LimitError, MismatchError

_MOST_LEAVES = 1 << 20

_Family = dict[tuple[object, ...], Leaf]
"""Leaves that go into one array, by their numbered placeholders and their place in a join."""


class Expansion:
    def __init__(self, rule: Rule, leaves: Sequence[tuple[str, Leaf]], where: str) -> None:
        self._rule = rule
        self._source, self._target = rule.ends
        self._function = rule.function and LeafFunction(rule.function, where)
        self._families: dict[tuple[tuple[str, str], ...], _Family] = {}
        self.used: set[Leaf] = set()
        for part, pattern in enumerate(self._source.names):
            if pattern is not None:
                self._gather(part, pattern, leaves)
        if not self.used and rule.source is not None and not rule.optional:
            close = difflib.get_close_matches(str(self._source.names[0]), dict(leaves), n=1)
            hint = f" (the closest is {close[0]})" if close else ""
            raise MismatchError(f"it matches no leaf{hint}; correct it, or set optional=True")

    def _gather(self, part: int, pattern: str, leaves: Sequence[tuple[str, Leaf]]) -> None:
        fits = patterns.matcher(pattern, self._source.numbered).fullmatch
        for name, leaf in leaves:
            if match := fits(name):
                values = match.groupdict()
                place = (*map(values.pop, self._source.numbered), part)
                family = self._families.setdefault(tuple(sorted(values.items())), {})
                if family.setdefault(place, leaf) is not leaf and self._rule.target is not None:
                    raise MismatchError(f"{name} is ambiguous: two stored leaves have that name")
                self.used.add(leaf)

    def results(self) -> Iterator[tuple[str, Lazy | Value]]:
        """Each leaf that the rule makes, with its name."""
        for carried, family in self._families.items() if self._rule.target is not None else ():
            values = dict(carried)
            counts = [
                len({place[axis] for place in family}) for axis in range(len(self._source.numbered))
            ]
            whole = self._assemble(family, counts, values, ())
            if self._rule.axes:
                sides = self._source.axes, self._target.axes
                whole = axes.rearrange(_array(whole), *sides, self._rule.sizes)
            yield from self._take_apart(whole, values)

    def _assemble(
        self, family: _Family, counts: list[int], values: dict[str, str], at: tuple[str, ...]
    ) -> Lazy | Value:
        if len(at) < len(counts):
            numbers = map(str, range(counts[len(at)]))
            layers = [self._assemble(family, counts, values, (*at, n)) for n in numbers]
            return lazy.stack([_array(layer) for layer in layers])
        parts = []
        for part, pattern in enumerate(self._source.names):
            if (leaf := family.get((*at, part))) is None:
                name = patterns.spell(str(pattern), values | dict(zip(self._source.numbered, at)))
                raise MismatchError(f"{name} is missing")
            own = lazy.stored(leaf) if isinstance(leaf, ArrayInfo) else leaf
            parts.append(self._through_function(own, "source"))
        return self._join([_array(part) for part in parts]) if len(parts) > 1 else parts[0]

    def _take_apart(
        self, whole: Lazy | Value, values: dict[str, str]
    ) -> Iterator[tuple[str, Lazy | Value]]:
        numbered = self._target.numbered
        counts = _array(whole).shape[: len(numbered)] if numbered else ()
        if 0 in counts:
            raise MismatchError(f"{whole} has no layers to unstack")
        if math.prod(counts) > _MOST_LEAVES:
            raise LimitError(f"{whole} would make over {_MOST_LEAVES} leaves")
        for numbers in itertools.product(*map(range, counts)):
            layer = whole
            for number in numbers:
                layer = lazy.take(_array(layer), number)
            parts = self._split(_array(layer)) if len(self._target.names) > 1 else [layer]
            for pattern, part in zip(self._target.names, parts):
                if pattern is not None:
                    name = patterns.spell(pattern, {**values, **dict(zip(numbered, numbers))})
                    yield name, self._through_function(part, "target")

    def _through_function(self, leaf: Lazy | Value, end: str) -> Lazy | Value:
        return self._function(leaf) if self._function and self._rule.on == end else leaf

    def _join(self, parts: list[Lazy]) -> Lazy:
        axis = self._along(parts[0])
        joined = lazy.join(parts, axis)
        # Held to `parts` in this direction too, so that the inverse cuts in the same places.
        lengths = [part.shape[axis] for part in parts]
        if lengths != self._lengths(joined.shape[axis], len(parts)):
            raise MismatchError(
                f"{parts[0].stored[0].name} and the rest have lengths {lengths} on axis {axis}; "
                "give their proportions as `parts`"
            )
        return joined

    def _split(self, array: Lazy) -> Sequence[Lazy | Value]:
        axis, count = self._along(array), len(self._target.names)
        lengths = self._lengths(array.shape[axis], count)
        if sum(lengths) != array.shape[axis]:
            shares = list(self._rule.parts or [1] * count)
            raise MismatchError(
                f"axis {axis} of {array} doesn't divide in the proportions {shares}"
            )
        cuts = itertools.accumulate(lengths, initial=0)
        return [lazy.narrow(array, axis, *span) for span in itertools.pairwise(cuts)]

    def _lengths(self, total: int, count: int) -> list[int]:
        shares = self._rule.parts or [1] * count
        return [total * share // sum(shares) for share in shares]

    def _along(self, array: Lazy) -> int:
        along = self._rule.along or 0
        if not -len(array.shape) <= along < len(array.shape):
            raise MismatchError(f"{array} has no axis {along}")
        return along % len(array.shape)


def _array(leaf: Lazy | Value) -> Lazy:
    if isinstance(leaf, Value):
        raise MismatchError(f"{leaf.name} is a plain {leaf}, not an array")
    return leaf
