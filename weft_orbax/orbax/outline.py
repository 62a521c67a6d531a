"""Orbax's own list of a tree's leaves, which we write for its sake and never read.

The v1 API takes a directory for a tree only if it has this file, and PyTreeCheckpointHandler
works out `transforms` from it.
"""

import json
from typing import Any

from weft_orbax.core import manifest, matching, values
from weft_orbax.core.leaves import Leaf, Value
from weft_orbax.errors import storage_errors
from weft_orbax.storage import Folder

FILE = "_METADATA"
TYPESTR = "weft_orbax"
"""The type of every leaf. Orbax names it in its error when our handlers aren't registered."""

_EMPTY: dict[type, str] = {dict: "Dict", list: "List", tuple: "Tuple"}
_SEQUENCE_KEY, _DICT_KEY = 1, 2


def keys_of(leaf: Leaf) -> tuple[str, ...]:
    return tuple([str(key.name) for key in leaf.path])


def write(folder: Folder) -> None:
    """Outlines the checkpoint that has been committed in `folder`."""
    root = manifest.read_root(folder)
    entries = {str(keys_of(leaf)): _entry(leaf) for leaf in manifest.leaves_of(root, folder.path)}
    content = {"tree_metadata": entries, "use_ocdbt": True, "use_zarr3": False}
    custom = values.decode(root.metadata, folder.path)
    try:
        text = json.dumps(content | {"custom_metadata": custom})
    except TypeError:  # The root holds more kinds of value than JSON does.
        text = json.dumps(content)
    with storage_errors(f"saving {folder.path}"):
        folder.replace(FILE, text.encode())


def _entry(leaf: Leaf) -> dict[str, Any]:
    empty = isinstance(leaf, Value) and matching.is_empty(leaf)
    kind = _EMPTY.get(type(leaf.value), "None") if isinstance(leaf, Value) and empty else TYPESTR
    keys = [
        {
            "key": str(k.name),
            "key_type": _SEQUENCE_KEY if k.kind in ("list", "tuple") else _DICT_KEY,
        }
        for k in leaf.path
    ]
    return {"key_metadata": keys, "value_metadata": {"value_type": kind, "skip_deserialize": empty}}
