from .api import open as open, save as save
from .convert import export_checkpoint as export_checkpoint, import_checkpoint as import_checkpoint
from .core.checkpoint import Array as Array, Checkpoint as Checkpoint
from .core.mapping import Mapping as Mapping, Rule as Rule
from .core.stats import Stats as Stats
from .errors import (
    AbortedError as AbortedError,
    CorruptError as CorruptError,
    ExistsError as ExistsError,
    LimitError as LimitError,
    MismatchError as MismatchError,
    MissingLeafError as MissingLeafError,
    NotFoundError as NotFoundError,
    StorageError as StorageError,
    UnsupportedError as UnsupportedError,
    VersionError as VersionError,
    WeftError as WeftError,
)
from .orbax.checkpointer import WeftCheckpointer as WeftCheckpointer
from .orbax.handler import (
    WeftCheckpointHandler as WeftCheckpointHandler,
    WeftRestore as WeftRestore,
    WeftSave as WeftSave,
    handler_registry as handler_registry,
)
from .orbax.rename import SyncedRename as SyncedRename
from .orbax.type_handler import (
    WeftTypeHandler as WeftTypeHandler,
    register_type_handlers as register_type_handlers,
    type_handler_registry as type_handler_registry,
)
from .store import Store as Store
