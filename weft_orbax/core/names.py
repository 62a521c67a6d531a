"""The names of the files in a checkpoint directory.

All but the root start with their save's id. Two saves to one directory therefore never touch each
other's files, and what a replaced or failed save leaves is plain from a listing.
"""

import re
import secrets
from typing import Annotated

import msgspec

ROOT = "weft.root"

Id = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
"""Of a save, a store, a writer or a collection."""
PackName = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
"""Its writer's id, and then as many random digits."""

_SAVE_FILE = re.compile(r"([0-9a-f]{16})\.(?:\d+\.part|[0-9a-f]{32}\.pack)")
_ROOT_DRAFT = re.compile(r"weft\.root\.([0-9a-f]{16})\.tmp")


def new_id() -> str:
    return secrets.token_hex(8)


def writer_of(pack: str) -> str:
    return pack[:16]


def part_file(save: str, rank: int) -> str:
    return f"{save}.{rank}.part"


def pack_file(save: str, pack: str) -> str:
    return f"{save}.{pack}.pack"


def save_of(file: str) -> str | None:
    """The id that one of our files carries. None for the root, and for anyone else's file."""
    match = _SAVE_FILE.fullmatch(file) or _ROOT_DRAFT.fullmatch(file)
    return match[1] if match else None
