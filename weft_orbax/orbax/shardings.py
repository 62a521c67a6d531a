"""JAX shardings as the core's index domains and descriptions, and back."""

import functools
import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from weft_orbax.core import geometry, placement
from weft_orbax.core.geometry import Box, Shape
from weft_orbax.core.leaves import Sharding
from weft_orbax.core.placement import Placement
from weft_orbax.errors import UnsupportedError

AXIS_TYPES = {kind.name.lower(): kind for kind in AxisType}

# JAX 0.12 deprecates the class, and early releases lack the function.
single_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


@functools.lru_cache(maxsize=1024)
def local_boxes(sharding: jax.sharding.Sharding, shape: Shape) -> dict[jax.Device, Box]:
    indices = sharding.addressable_devices_indices_map(shape)
    return {device: geometry.box_of(index or (), shape) for device, index in indices.items()}


@functools.lru_cache(maxsize=1024)
def place(sharding: jax.sharding.Sharding, shape: Shape, members: tuple[int, ...]) -> Placement:
    """The placement among `members`, the process indices by rank."""
    ranks = {process: rank for rank, process in enumerate(members)}
    domains = [
        (geometry.box_of(index, shape), ranks[device.process_index])
        for device, index in sharding.devices_indices_map(shape).items()
        if device.process_index in ranks
    ]
    return placement.place(shape, domains, "among the saving processes")


def spec_axes(spec: PartitionSpec) -> tuple[tuple[str, ...], ...]:
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in spec)


@functools.lru_cache(maxsize=1024)
def describe(sharding: jax.sharding.Sharding) -> Sharding | None:
    device = next(iter(sharding.device_set))
    # The default goes unnamed, as its name differs between platforms and releases.
    kind = None if sharding.memory_kind == device.default_memory().kind else sharding.memory_kind
    if len(sharding.device_set) == 1 and not isinstance(sharding, NamedSharding):
        return Sharding(devices=(device.id,), platform=device.platform, memory_kind=kind)
    if not isinstance(sharding, NamedSharding):
        return None
    if getattr(sharding.spec, "unreduced", None):
        raise UnsupportedError("its shards are unreduced partial sums; reduce them first")
    mesh = sharding.mesh
    return Sharding(
        axes=tuple(map(str, mesh.axis_names)),
        mesh=mesh.devices.shape,
        devices=tuple(device.id for device in mesh.devices.flat),
        spec=tuple(tuple(map(str, axes)) for axes in spec_axes(sharding.spec)),
        axis_types=tuple(kind.name.lower() for kind in mesh.axis_types),
        platform=device.platform,
        memory_kind=kind,
    )


def partition(saved: Sharding) -> tuple[str | tuple[str, ...] | None, ...]:
    return tuple(axes[0] if len(axes) == 1 else axes or None for axes in saved.spec)


@functools.lru_cache(maxsize=1024)
def rebuild(saved: Sharding, shape: Shape) -> jax.sharding.Sharding | None:
    """The saved sharding, if its devices are here and it fits the shape."""
    try:
        here = {device.id: device for device in jax.devices(saved.platform)}
        devices = [here[id_] for id_ in saved.devices]
        if not saved.axes:
            mine = devices[0].process_index == jax.process_index()
            return single_device(devices[0], memory_kind=saved.memory_kind) if mine else None
        if len(set(devices)) != math.prod(saved.mesh) or len(saved.spec) > len(shape):
            return None
        kinds = tuple(AXIS_TYPES[kind] for kind in saved.axis_types)
        mesh = Mesh(np.array(devices).reshape(saved.mesh), saved.axes, axis_types=kinds or None)
        spec = PartitionSpec(*partition(saved))
        sharding = NamedSharding(mesh, spec, memory_kind=saved.memory_kind)
        sharding.shard_shape(shape)
    except Exception:  # The description is only advice, and JAX rejects bad ones in many ways.
        return None
    return sharding
