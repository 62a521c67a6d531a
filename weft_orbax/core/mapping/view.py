"""A mapping, and the view that it gives of a source."""

import dataclasses
import json
import os
import pathlib
from collections.abc import Iterable, Sequence

import msgspec

from weft_orbax.core import tree, values
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.mapping import lazy
from weft_orbax.core.mapping.expand import Expansion
from weft_orbax.core.mapping.fill import fill, steps_for
from weft_orbax.core.mapping.lazy import Lazy
from weft_orbax.core.mapping.rule import DATA_FIELDS, Rule
from weft_orbax.core.source import Request, Source
from weft_orbax.core.stats import Meter
from weft_orbax.core.tree import Key, Path
from weft_orbax.errors import MismatchError, UnsupportedError, located, storage_errors
from weft_orbax.storage import PathLike


@dataclasses.dataclass(frozen=True, init=False)
class Mapping:
    """Rules that show stored leaves under other names and layouts. Their order doesn't matter."""

    rules: tuple[Rule, ...]

    def __init__(self, rules: Iterable[Rule]) -> None:
        listed = tuple(rules) if isinstance(rules, Iterable) else None
        if listed is None or not all(isinstance(rule, Rule) for rule in listed):
            raise UnsupportedError("a Mapping takes a list of weft.Rule")
        object.__setattr__(self, "rules", listed)

    @classmethod
    def from_json(cls, path: PathLike) -> "Mapping":
        """Loads a list of objects with the fields of `Rule`, less its functions."""
        with storage_errors(f"reading {os.fspath(path)}"):
            content = pathlib.Path(path).read_bytes()
        with located(os.fspath(path)):
            try:
                entries = msgspec.convert(json.loads(content), list[dict])
            except (ValueError, msgspec.ValidationError, RecursionError) as cause:
                raise UnsupportedError(f"not a JSON list of rules ({cause})") from cause
            for entry in entries:
                if not {"source", "target"} <= entry.keys() <= DATA_FIELDS.keys():
                    raise UnsupportedError(
                        f"a rule has the fields {list(entry)}; it needs source and target, and "
                        f"may have {', '.join(list(DATA_FIELDS)[2:])}"
                    )
            return cls(Rule(**entry) for entry in entries)

    def inverse(self) -> "Mapping":
        """The mapping for the other direction."""
        return Mapping(rule.inverse() for rule in self.rules)

    def apply(self, source: Source) -> Source:
        """A view with the leaves that the rules make, and those that no rule names."""
        return _View(source, self.rules)


class _View:
    def __init__(self, source: Source, rules: Sequence[Rule]) -> None:
        self._source = source
        self.path = source.path
        self.metadata = source.metadata
        self.fingerprint = source.fingerprint
        self.identity = source.identity
        named = [(leaf.name, leaf) for leaf in source.leaves]
        made: dict[str, list[Lazy | Value]] = {}
        used: set[Leaf] = set()
        reshaped: set[str] = set()
        for rule in rules:
            with located(where := f"{self.path}: {rule}"):
                expansion = Expansion(rule, named, where)
                for name, result in expansion.results():
                    made.setdefault(name, []).append(result)
                    if rule.axes or rule.function or rule.along is not None:
                        reshaped.add(name)
            used |= expansion.used
        self.leaves = [leaf for leaf in source.leaves if leaf not in used]
        self._arrays: dict[Leaf, Lazy] = {}
        self._add(made, reshaped)

    def _add(self, made: dict[str, list[Lazy | Value]], reshaped: set[str]) -> None:
        paths = (leaf.path for leaf in self.leaves)
        branches = {tree.dotted(p[:n]): p[:n] for p in paths for n in range(1, len(p) + 1)}
        for name, results in made.items():
            path, where = _path(name, branches), f"{self.path}: {name}"
            with located(where):
                result = _tied(results, where)
            if isinstance(result, Value):
                self.leaves.append(Value(path, result.value))
            else:
                self.leaves.append(info := _info(path, result, name in reshaped))
                self._arrays[info] = result
        if (clash := tree.first_clash(leaf.path for leaf in self.leaves)) is not None:
            raise MismatchError(
                f"{self.path}: the mapping puts {tree.dotted(clash)} where another leaf is; "
                "rename or drop one of them"
            )

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        steps: list[Request | lazy.Detour] = []
        for request in requests:
            array = self._arrays.get(request.array)
            steps += (
                steps_for(array, request.box, request.out, request.cast) if array else [request]
            )
        fill(self._source, steps, meter)

    def verify(self, meter: Meter, data: bool = True) -> dict[Leaf, str]:
        stored = self._source.verify(meter, data)
        faults = {leaf: stored[leaf] for leaf in self.leaves if leaf in stored}
        for leaf, array in self._arrays.items() if stored else ():
            if bad := next((info for info in array.stored if info in stored), None):
                faults[leaf] = f"{bad.name}: {stored[bad]}"
        return faults


def _path(name: str, branches: dict[str, Path]) -> Path:
    """The keys for a dotted name. It grows on the branch of a stored leaf, where there is one."""
    keys = name.split(".")
    count = next((n for n in range(len(keys), 0, -1) if ".".join(keys[:n]) in branches), 0)
    branch = branches[".".join(keys[:count])] if count else ()
    return (*branch, *[Key("dict", key) for key in keys[count:]])


def _tied(results: list[Lazy | Value], where: str) -> Lazy | Value:
    if len(results) == 1:
        return results[0]
    arrays = [result for result in results if isinstance(result, Lazy)]
    if len(arrays) == len(results):
        return lazy.tie(arrays, where)
    plain = [result for result in results if isinstance(result, Value)]
    if arrays or len({values.encode(each.value, each.name) for each in plain}) > 1:
        raise MismatchError(f"tied to {plain[0].name} and to a leaf that differs; drop one of them")
    return plain[0]


def _info(path: Path, array: Lazy, reshaped: bool) -> ArrayInfo:
    first = array.stored[0]
    if not reshaped:
        return msgspec.structs.replace(first, path=path)
    origin = "numpy" if first.origin == "scalar" and array.shape else first.origin
    # The last axis of PRNG key data is one key.
    keys = (array.dtype, array.shape[-1:]) == (first.dtype, first.shape[-1:])
    return ArrayInfo(path, array.dtype, array.shape, origin, None, first.prng if keys else None)
