"""The files that Orbax and DCP keep around a checkpoint."""

import json

from weft_orbax.errors import CorruptError
from weft_orbax.storage import Folder

STEP_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
"""Where Orbax can't rename, it takes a directory for unfinished until this is in it."""
SIDE_FILES = frozenset({STEP_FILE, COMMIT_FILE, ".metadata", "_METADATA", "_sharding"})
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
