"""One rule of a mapping: what it may say, and its inverse."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec

from weft_orbax.core.mapping import axes, patterns
from weft_orbax.errors import UnsupportedError

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_Several = Annotated[tuple[str | None, ...], msgspec.Meta(min_length=2)]
DATA_FIELDS: dict[str, Any] = {
    "source": str | _Several | None,
    "target": str | _Several | None,
    "axes": str | None,
    "sizes": dict[str, _Positive],
    "along": int | None,
    "parts": tuple[_Positive, ...] | None,
    "optional": bool,
}

Names = str | Sequence[str | None] | None


@dataclasses.dataclass(frozen=True)
class End:
    """The source or the target of a rule."""

    names: tuple[str | None, ...]
    placeholders: list[str]
    numbered: list[str]
    """The placeholders that the other end lacks. There, they are axes."""
    axes: axes.Side
    """With an axis in front for each numbered placeholder."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """Shows the stored leaves that match `source` as `target`. docs/mapping.md has each field."""

    source: Names
    target: Names
    axes: str | None = None
    _: dataclasses.KW_ONLY
    sizes: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    along: int | None = None
    parts: Sequence[int] | None = None
    optional: bool = False
    function: Callable[[Any], Any] | None = None
    undo: Callable[[Any], Any] | None = None
    on: Literal["source", "target"] = "source"

    def __post_init__(self) -> None:
        for field, kind in DATA_FIELDS.items():
            try:
                object.__setattr__(self, field, msgspec.convert(getattr(self, field), kind))
            except msgspec.ValidationError as cause:
                raise UnsupportedError(f"{self}: {field}: {cause}") from cause
        if fault := self._option_fault() or self._name_fault():
            raise UnsupportedError(f"{self}: {fault}")

    def __str__(self) -> str:
        return f"the rule {self.source!r} -> {self.target!r}"

    def inverse(self) -> "Rule":
        if self.function and not self.undo:
            raise UnsupportedError(f"{self} has no inverse: give its function an `undo`")
        if isinstance(self.target, tuple) and None in self.target:
            raise UnsupportedError(f"{self} has no inverse: it drops a part")
        return dataclasses.replace(
            self,
            source=self.target,
            target=self.source,
            axes=self.axes and " -> ".join(side.strip() for side in self.axes.split("->")[::-1]),
            function=self.undo,
            undo=self.function,
            on="target" if self.function and self.on == "source" else "source",
        )

    @functools.cached_property
    def ends(self) -> tuple[End, End]:
        names = [end if isinstance(end, tuple) else (end,) for end in (self.source, self.target)]
        found = [patterns.placeholders(next(filter(None, each), "")) for each in names]
        sides = axes.parse(self.axes or "... -> ...")
        drops = None in (self.source, self.target)

        def end(own: int) -> End:
            numbered = [] if drops else [name for name in found[own] if name not in found[1 - own]]
            side = (*[(name,) for name in numbered], *sides[own])
            return End(names[own], found[own], numbered, side)

        return end(0), end(1)

    def _option_fault(self) -> str | None:
        lists = [end for end in (self.source, self.target) if isinstance(end, tuple)]
        if any(each is not None and not callable(each) for each in (self.function, self.undo)):
            return "`function` and `undo` must be functions of one leaf"
        if self.undo and not self.function:
            return "`undo` needs a `function`"
        if self.on not in ("source", "target"):
            return f"`on` must be 'source' or 'target', not {self.on!r}"
        if None in (self.source, self.target) and (self.axes or self.function or lists):
            return "a rule that drops takes one name, and no axes or function"
        if len(lists) > 1:
            return "a rule joins or splits, not both; apply one mapping after another"
        if bool(lists) != (self.along is not None):
            return "a list of names and `along` go together; to tie leaves, write a rule for each"
        if self.parts is not None and [len(self.parts)] != [len(each) for each in lists]:
            return "`parts` needs one number for each name in a list"
        if isinstance(self.source, tuple) and None in self.source:
            return "every part of a join needs a name"
        return None

    def _name_fault(self) -> str | None:
        for end in self.ends:
            names = [name for name in end.names if name is not None]
            if len(set(names)) < len(names):
                return "a name is listed twice"
            if any(set(patterns.placeholders(name)) != set(end.placeholders) for name in names):
                return "the names in a list must have the same placeholders"
        left, right = (axes.factors(end.axes) for end in self.ends)
        if twice := [name for side in (left, right) for name in side if side.count(name) > 1]:
            return f"{twice[0]} is on one side twice, in `axes` or as a placeholder"
        if lone := sorted(set(left) ^ set(right)):
            return f"{lone[0]} must be on both sides, in `axes` or as a placeholder"
        if unknown := sorted(self.sizes.keys() - (set(left) - {axes.REST})):
            return f"`sizes` has {unknown[0]}, which is no axis"
        return None
