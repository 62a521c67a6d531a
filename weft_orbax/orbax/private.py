"""The Orbax names that we need and that have no public home."""

from orbax.checkpoint._src.metadata.sharding import DeviceMetadata, DeviceMetadataMesh
from orbax.checkpoint._src.metadata.tree import TreeMetadata, build_default_tree_metadata

__all__ = ["DeviceMetadata", "DeviceMetadataMesh", "TreeMetadata", "build_default_tree_metadata"]
