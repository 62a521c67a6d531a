"""JAX trees as typed key paths."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from weft_orbax.core import tree
from weft_orbax.core.tree import Key, Path
from weft_orbax.errors import MismatchError, UnsupportedError


def is_empty(node: Any) -> bool:
    return node is None or (isinstance(node, dict | list | tuple | Mapping) and not len(node))


def path_of(keypath: Sequence[Any]) -> Path:
    path: Path = ()
    for key in keypath:
        if isinstance(key, jax.tree_util.DictKey):
            path += (tree.dict_key(key.key, path),)
        elif isinstance(key, jax.tree_util.GetAttrKey):
            path += (Key("attr", key.name),)
        elif isinstance(key, jax.tree_util.SequenceKey):
            path += (Key("list", key.idx),)
        elif isinstance(key, jax.tree_util.FlattenedIndexKey):
            path += (Key("list", key.key),)
        else:
            path += (Key("attr", str(key)),)
    return path


def flatten(state: Any) -> tuple[list[Path], list[Any], Any]:
    """Paths, leaves and structure. None and empty containers count as leaves."""
    try:
        flat, structure = jax.tree_util.tree_flatten_with_path(state, is_leaf=is_empty)
    except ValueError as cause:  # Such as a dict with keys that don't sort.
        raise UnsupportedError(f"JAX can't flatten the tree: {cause}") from cause
    return [path_of(keys) for keys, _ in flat], [leaf for _, leaf in flat], structure


def args_for(paths: Sequence[Path], args: Any, what: str, spare: bool = False) -> list[Any]:
    """The entry of the tree `args` at each path, or above it, or None.

    An entry that applies to no path is refused, unless `spare` ones are allowed.
    """
    if args is None:
        return [None] * len(paths)
    given = {tree.names(p): (p, arg) for p, arg in zip(*flatten(args)[:2]) if not is_empty(arg)}
    unused = dict(given)
    found = []
    for path in paths:
        names = tree.names(path)
        while names and names not in given:
            names = names[:-1]
        unused.pop(names, None)
        found.append(given[names][1] if names in given else None)
    if unused and not spare:
        strays = ", ".join(tree.dotted(path) for path, _ in unused.values())
        raise MismatchError(f"{what} has entries for leaves that the tree lacks: {strays}")
    return found
