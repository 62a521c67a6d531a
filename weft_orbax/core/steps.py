"""The files that Orbax and DCP keep around a checkpoint."""

import json

from weft_orbax.core import marker, outline
from weft_orbax.errors import CorruptError
from weft_orbax.storage import Folder

STEP_FILE = "_CHECKPOINT_METADATA"
SHARDINGS_FILE = "_sharding"
COMMIT_FILE = "commit_success.txt"
"""Where Orbax can't rename, it takes a directory for unfinished until this is in it."""
SIGNS = (marker.NAME, COMMIT_FILE)
"""The files that tell DCP's trainers and Orbax that a checkpoint is complete."""
SIDE_FILES = frozenset({*SIGNS, STEP_FILE, outline.FILE, SHARDINGS_FILE})
DRAFT_SUFFIX = ".orbax-checkpoint-tmp"
"""Orbax doesn't take a directory with this in its name for a step."""

_MOST_BYTES = 64 << 20


def items(folder: Folder) -> list[str] | None:
    """The names of the item folders, if `folder` is an Orbax step."""
    try:
        handlers = json.loads(folder.read(STEP_FILE, _MOST_BYTES)).get("item_handlers")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, AttributeError, RecursionError) as cause:
        raise CorruptError(f"{folder.path}/{STEP_FILE}: malformed ({cause})") from cause
    return list(handlers) if isinstance(handlers, dict) else None
