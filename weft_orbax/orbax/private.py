"""The Orbax names that we need and that have no public home."""

import importlib
from typing import Any

from orbax.checkpoint._src.metadata.sharding import DeviceMetadata, DeviceMetadataMesh
from orbax.checkpoint._src.metadata.tree import TreeMetadata, build_default_tree_metadata

__all__ = ["DeviceMetadata", "DeviceMetadataMesh", "TreeMetadata", "build_default_tree_metadata"]

# These load on first use, so that only users of the v1 API depend on its layout.
_V1 = {
    "get_context": "context.context",
    "ArrayMetadata": "serialization.array_leaf_handler",
    "NumpyMetadata": "serialization.numpy_leaf_handler",
}


def __getattr__(name: str) -> Any:
    if name not in _V1:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"orbax.checkpoint.experimental.v1._src.{_V1[name]}")
    return getattr(module, name)
