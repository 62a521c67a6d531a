"""Typed key paths, and trees of plain containers."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from weft_orbax.errors import LimitError, UnsupportedError

MAX_DEPTH = 100

KeyKind = Literal["dict", "list", "tuple", "attr"]
KeyName = str | int | float | bool | None | tuple[str | int, ...]


class Key(msgspec.Struct, frozen=True, array_like=True, gc=False, forbid_unknown_fields=True):
    """One step down a tree: the kind of container, and the child's name or position in it."""

    kind: KeyKind
    name: KeyName


Path = tuple[Key, ...]


def dict_key(name: Any, parent: Path) -> Key:
    if type(name) is not str:
        name = name.value if isinstance(name, enum.Enum) else name
        name = name.item() if isinstance(name, np.generic) else name
        parts = name if type(name) is tuple else ()
        plain = type(name) in (str, int, float, bool, type(None), tuple)
        if not plain or any(type(part) not in (str, int) for part in parts):
            raise UnsupportedError(f"{dotted(parent)}: the dict key {name!r} can't be stored")
    return Key("dict", name)


def dotted(path: Path) -> str:
    """The name for display, and for matching across frameworks. It needn't be unique."""
    return ".".join([str(key.name) for key in path])


def names(path: Path) -> tuple[KeyName, ...]:
    return tuple([key.name for key in path])


def flatten(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of nested mappings, sequences and dataclasses. Empty containers are leaves."""
    if len(path) > MAX_DEPTH:
        raise LimitError(f"{dotted(path[:5])}...: nested more than {MAX_DEPTH} deep")
    children: list[tuple[Key, Any]] = []
    if isinstance(tree, Mapping):
        children, tree = [(dict_key(name, path), child) for name, child in tree.items()], {}
    elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
        children, tree = [(Key("attr", n), child) for n, child in zip(tree._fields, tree)], ()
    elif isinstance(tree, list | tuple):
        kind: KeyKind = "list" if isinstance(tree, list) else "tuple"
        children = [(Key(kind, position), child) for position, child in enumerate(tree)]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        children = [(Key("attr", f.name), getattr(tree, f.name)) for f in dataclasses.fields(tree)]
    if not children:
        yield path, tree
    for key, child in children:
        yield from flatten(child, (*path, key))


def unflatten(leaves: Iterable[tuple[Path, Any]], depth: int = 0) -> Any:
    """The tree of dicts, lists and tuples with these leaves. Attributes become dict keys."""
    groups: dict[KeyName, list[tuple[Path, Any]]] = {}
    kind = "dict"
    for path, leaf in leaves:
        if len(path) == depth:
            return leaf
        kind = path[depth].kind
        groups.setdefault(path[depth].name, []).append((path, leaf))
    children = {name: unflatten(group, depth + 1) for name, group in groups.items()}
    # A sequence with gaps stays a dict, so that no element moves to another position.
    if kind in ("list", "tuple") and children.keys() == set(range(len(children))):
        items = [children[position] for position in range(len(children))]
        return items if kind == "list" else tuple(items)
    return children


def first_clash(paths: Iterable[Path]) -> Path | None:
    """A path that repeats another, or lies above or below one. No tree has such a leaf."""
    top: dict[Any, Any] = {}
    for path in paths:
        node, name = top, None
        for key in path:
            node = node.setdefault(name, {})
            if node is None:
                return path
            name = key.name
        if name in node:
            return path
        node[name] = None
    return None
