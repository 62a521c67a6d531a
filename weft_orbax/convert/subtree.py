"""One subtree of a source, as a source of its own."""

import difflib
from collections.abc import Sequence

import msgspec

from weft_orbax.core.leaves import ArrayInfo, Leaf
from weft_orbax.core.source import Request, Source
from weft_orbax.core.stats import Meter
from weft_orbax.core.tree import Key, Path, dotted
from weft_orbax.errors import MissingLeafError


def is_under(leaf: Leaf, name: str) -> bool:
    return f"{leaf.name}.".startswith(f"{name}.")


def select(source: Source, name: str) -> list[Leaf]:
    """The leaf with this dotted name, or those below it."""
    if found := [leaf for leaf in source.leaves if is_under(leaf, name)]:
        return found
    names = sorted(
        {".".join(leaf.name.split(".")[: name.count(".") + 1]) for leaf in source.leaves}
    )
    hints = difflib.get_close_matches(name, names, n=1) or names[:8]
    hint = f"; try {', '.join(hints)}" if hints else ""
    raise MissingLeafError(f"{source.path}: no leaf or subtree is named {name}{hint}")


class Subtree:
    """Names lose the prefix. A leaf that is selected by its own name keeps its last key."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._originals: dict[Leaf, Leaf] = {
            msgspec.structs.replace(leaf, path=_below(leaf.path, name)): leaf
            for leaf in select(source, name)
        }
        self.leaves = list(self._originals)
        self.path = source.path
        self.metadata = source.metadata
        self.fingerprint = source.fingerprint
        self.identity = source.identity

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        translated = []
        for request in requests:
            original = self._originals[request.array]
            assert isinstance(original, ArrayInfo)
            translated.append(Request(original, request.box, request.out, request.cast))
        self._source.read(translated, meter)

    def verify(self, meter: Meter, data: bool = True) -> dict[Leaf, str]:
        faults = self._source.verify(meter, data)
        return {leaf: faults[old] for leaf, old in self._originals.items() if old in faults}


def _below(path: Path, prefix: str) -> Path:
    for depth in range(1, len(path) + 1):
        if len(name := dotted(path[:depth])) > len(prefix):  # The prefix ends inside this key.
            return (Key("dict", name[len(prefix) + 1 :]), *path[depth:])
        if name == prefix:
            return path[depth:] or path[-1:]
    return path
