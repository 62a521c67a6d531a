"""The outline that we write for Orbax's sake, and never read.

The v1 API takes a directory for a tree only if it has one, and PyTreeCheckpointHandler works out
`transforms` from it.
"""

import json

import msgspec

from weft_orbax.core import manifest, outline, values
from weft_orbax.errors import storage_errors
from weft_orbax.storage import Folder

TYPESTR = "weft_orbax"
"""The type of every leaf. Orbax names it in its error when our handlers aren't registered."""


def write(folder: Folder) -> None:
    """Outlines the checkpoint that has been committed in `folder`."""
    root = manifest.read_root(folder)
    leaves = manifest.leaves_of(root, folder.path)
    kinds = {leaf: outline.empty_kind(leaf) or TYPESTR for leaf in leaves}
    content = msgspec.to_builtins(outline.of(kinds, None))
    try:
        text = json.dumps(content | {"custom_metadata": values.decode(root.metadata, folder.path)})
    except TypeError:  # The root holds more kinds of value than JSON does.
        text = json.dumps(content)
    with storage_errors(f"saving {folder.path}"):
        folder.replace(outline.FILE, text.encode())
