"""Orbax's own list of a tree's leaves, as its `_METADATA` file has it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from weft_orbax.core.leaves import Leaf, Value
from weft_orbax.core.matching import is_empty

FILE = "_METADATA"
SEQUENCE, DICT = 1, 2
EMPTY: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple}


class KeyEntry(msgspec.Struct, gc=False):
    key: str
    key_type: int


class ValueEntry(msgspec.Struct, gc=False):
    value_type: str
    skip_deserialize: bool = False


class LeafEntry(msgspec.Struct):
    key_metadata: list[KeyEntry]
    value_metadata: ValueEntry


class Outline(msgspec.Struct):
    tree_metadata: dict[str, LeafEntry]
    use_ocdbt: bool | None = None
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


def keys_of(leaf: Leaf) -> tuple[str, ...]:
    return tuple([str(key.name) for key in leaf.path])


def empty_kind(leaf: Leaf) -> str | None:
    """Orbax's name for the leaf's type, if it is None or an empty container."""
    if isinstance(leaf, Value) and is_empty(leaf):
        return next(name for name, kind in EMPTY.items() if isinstance(leaf.value, kind))
    return None


def of(kinds: Mapping[Leaf, str], metadata: Any) -> Outline:
    """`kinds` has Orbax's name for each leaf's type."""
    entries = {}
    for leaf, kind in kinds.items():
        keys = [
            KeyEntry(str(key.name), SEQUENCE if key.kind in ("list", "tuple") else DICT)
            for key in leaf.path
        ]
        entries[str(keys_of(leaf))] = LeafEntry(keys, ValueEntry(kind, kind in EMPTY))
    return Outline(entries, True, False, True, metadata)
