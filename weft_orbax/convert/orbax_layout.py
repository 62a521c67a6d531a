"""The files of a stock Orbax checkpoint: JSON for the tree, and a Zarr array for each leaf.

Orbax itself saves and restores only whole arrays, so conversions go through TensorStore instead.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import tensorstore

from weft_orbax.errors import StorageError, WeftError
from weft_orbax.storage import Folder
from weft_orbax.storage.bucket import BucketFolder

STRINGS = "_strings.json"
ARRAYS_FOLDER, ARRAYS = "array_metadatas", "process_0"

_FAILED_REQUESTS = {
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
}


class Step(msgspec.Struct):
    item_handlers: Any = None
    custom_metadata: Any = None


class ArrayNotes(msgspec.Struct):
    param_name: str
    write_shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    ext_metadata: dict[str, Any] | None = None


class Arrays(msgspec.Struct):
    array_metadatas: list[dict[Literal["array_metadata"], ArrayNotes]] = []


def kvstore(folder: Folder, ocdbt: bool) -> Any:
    """The store in which each array has the prefix `name/`."""
    base: Any = {"driver": "file", "path": f"{folder.path}/"}
    if isinstance(folder, BucketFolder):
        opened = folder.request("", lambda kv, key: tensorstore.KvStore.open((kv / key).spec()))
        base = opened.spec().to_json()
    # The cache keeps the database's tree, which every array needs. It is too small for chunks.
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 16 << 20}})
    spec = {"driver": "ocdbt", "base": base} if ocdbt else base
    return tensorstore.KvStore.open(spec, context=context).result()


@contextlib.contextmanager
def failing_as(kind: type[WeftError], where: str) -> Iterator[None]:
    """TensorStore raises ValueError for everything, with its source locations appended."""
    try:
        yield
    except WeftError:
        raise
    except ValueError as cause:
        reason = re.split(r" \[[\w .-]+='", str(cause))[0]
        refused = reason.partition(":")[0] in _FAILED_REQUESTS
        raise (StorageError if refused else kind)(f"{where}: {reason}") from cause
