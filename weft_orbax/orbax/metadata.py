"""Stored leaves as Orbax's metadata objects. This touches no device and no array data."""

import functools
import math
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from weft_orbax.core import dtypes, matching, tree
from weft_orbax.core.leaves import ArrayInfo, Leaf, Sharding
from weft_orbax.core.source import Source
from weft_orbax.orbax import private, shardings


def tree_metadata(source: Source) -> Any:
    directory = epath.Path(source.path)
    leaves = [(leaf.path, leaf_metadata(leaf, directory)) for leaf in source.leaves]
    return private.build_default_tree_metadata(
        tree.unflatten(leaves), custom_metadata=source.metadata
    )


def leaf_metadata(leaf: Leaf, directory: epath.Path) -> Any:
    if isinstance(leaf, ArrayInfo):
        dtype = dtypes.numpy_dtype(leaf.dtype, f"{directory}: {leaf.name}")
        if leaf.origin == "scalar":
            return ocp.metadata.ScalarMetadata(leaf.name, directory, dtype=dtype)
        sharding = sharding_of(leaf.sharding) if leaf.sharding and leaf.origin == "jax" else None
        return ocp.metadata.ArrayMetadata(leaf.name, directory, leaf.shape, sharding, dtype)
    if matching.is_empty(leaf):
        return leaf.value
    if isinstance(leaf.value, int | float | complex):
        return ocp.metadata.ScalarMetadata(leaf.name, directory, dtype=np.dtype(type(leaf.value)))
    if isinstance(leaf.value, str):
        return ocp.metadata.StringMetadata(leaf.name, directory)
    return ocp.metadata.Metadata(leaf.name, directory)


@functools.lru_cache(maxsize=256)
def sharding_of(saved: Sharding) -> Any:
    if not saved.devices or len(saved.devices) != math.prod(saved.mesh):
        return None
    if not saved.axes:
        platform = "cuda" if saved.platform == "gpu" else saved.platform
        # A TPU's name has its coordinates in it, which aren't stored.
        named = platform in ("cpu", "cuda")
        return (
            ocp.metadata.SingleDeviceShardingMetadata(f"{platform}:{saved.devices[0]}")
            if named
            else None
        )
    devices = np.array([private.DeviceMetadata(id_) for id_ in saved.devices]).reshape(saved.mesh)
    return ocp.metadata.NamedShardingMetadata(
        shape=np.array(saved.mesh),
        axis_names=list(saved.axes),
        partition_spec=shardings.partition(saved),
        axis_types=tuple(shardings.AXIS_TYPES.get(kind) for kind in saved.axis_types) or None,
        device_mesh=private.DeviceMetadataMesh(devices.tolist()),
    )
