"""Fast, small, verified sharded checkpoints for Orbax and torch DCP."""

import importlib
from typing import Any

from weft_orbax.api import open, save
from weft_orbax.core.checkpoint import Array, Checkpoint
from weft_orbax.core.stats import Stats
from weft_orbax.errors import (
    AbortedError,
    CorruptError,
    ExistsError,
    LimitError,
    MismatchError,
    MissingLeafError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    VersionError,
    WeftError,
)

__all__ = [
    "AbortedError",
    "Array",
    "Checkpoint",
    "CorruptError",
    "ExistsError",
    "LimitError",
    "MismatchError",
    "MissingLeafError",
    "NotFoundError",
    "Stats",
    "StorageError",
    "UnsupportedError",
    "VersionError",
    "WeftError",
    "open",
    "save",
]

# These load on first use. Some import JAX and Orbax, which takes seconds.
_LAZY = {
    "Mapping": "core.mapping",
    "Rule": "core.mapping",
    "Store": "store",
    "export_checkpoint": "convert",
    "import_checkpoint": "convert",
    "SyncedRename": "orbax.rename",
    "WeftCheckpointHandler": "orbax.handler",
    "WeftCheckpointer": "orbax.checkpointer",
    "WeftRestore": "orbax.handler",
    "WeftSave": "orbax.handler",
    "WeftTypeHandler": "orbax.type_handler",
    "handler_registry": "orbax.handler",
    "register_type_handlers": "orbax.type_handler",
    "type_handler_registry": "orbax.type_handler",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY]
