"""Finding the stored leaf that a name, or a target's key path, stands for."""

import difflib
import functools
from collections.abc import Hashable, Sequence

from weft_orbax.core.leaves import Leaf, Value
from weft_orbax.core.tree import KeyName, Path, dotted, names
from weft_orbax.errors import MismatchError, MissingLeafError, UnsupportedError


def is_empty(leaf: Leaf) -> bool:
    """Whether the leaf is None or an empty container, so that leaving it out loses nothing."""
    if not isinstance(leaf, Value):
        return False
    return leaf.value is None or (isinstance(leaf.value, dict | list | tuple) and not leaf.value)


class Matcher:
    def __init__(self, leaves: Sequence[Leaf], where: str) -> None:
        self._leaves = leaves
        self._where = where
        # The kinds of container don't count: a list may be restored into a tuple, and a dict into
        # a dataclass.
        self._by_keys = {names(leaf.path): leaf for leaf in leaves}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Leaf]]:
        groups: dict[str, list[Leaf]] = {}
        for leaf in self._leaves:
            groups.setdefault(leaf.name, []).append(leaf)
        return groups

    def match(self, paths: Sequence[Path]) -> list[Leaf | None]:
        """The leaf for each target path: the one with its keys, or else with its dotted name."""
        found = [self._by_keys.get(names(path)) for path in paths]
        taken = set(found)
        for position, path in enumerate(paths):
            if found[position] is None and (leaf := self.named(dotted(path))) not in taken:
                found[position] = leaf
                taken.add(leaf)
        return found

    def named(self, name: str) -> Leaf | None:
        leaves = self._by_name.get(name, [])
        if len(leaves) > 1:
            choices = " or ".join(str(names(leaf.path)) for leaf in leaves)
            raise MismatchError(f"{self._where}: {name} is ambiguous; use the keys {choices}")
        return leaves[0] if leaves else None

    def get(self, name: str | tuple[KeyName, ...]) -> Leaf:
        """The leaf with this dotted name, or this tuple of keys."""
        if not isinstance(name, Hashable):
            raise UnsupportedError(f"{self._where}: {name!r} is no name or tuple of keys")
        leaf = self.named(name) if isinstance(name, str) else self._by_keys.get(name)
        if leaf is None:
            close = difflib.get_close_matches(str(name), self._by_name, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise MissingLeafError(f"{self._where}: no leaf is named {name}{hint}")
        return leaf


def refuse(differences: Sequence[str], where: str, advice: str = "") -> None:
    """Raises one error that lists every difference between a target and a checkpoint, if any."""
    if differences:
        lines = [f"{where} doesn't match the target:", *(f"  {line}" for line in differences)]
        raise MismatchError("\n".join([*lines, advice] if advice else lines))
