"""Reading each replicated shard in one process, and spreading it over the interconnect.

The array gets a leading axis with an entry for each replica. One replica holds the shard's bits,
as unsigned integers, and the others hold zeros, so the sum over that axis is exact.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from weft_orbax.core import dtypes, placement
from weft_orbax.core.geometry import Box, Layout
from weft_orbax.orbax import shardings
from weft_orbax.orbax.group import Group
from weft_orbax.orbax.wishes import Wish

_WORTH_COMPILING = 1 << 20


class Stack(NamedTuple):
    """How this process holds an array until it is spread."""

    sharding: NamedSharding
    shape: tuple[int, ...]
    reads: dict[jax.Device, Box]
    """The devices that get data. The others get zeros."""


def choose(wishes: Sequence[Wish], group: Group) -> dict[int, Stack]:
    """The arrays to spread, by position. Every process makes the same choice."""
    if group.size == 1:
        return {}
    placed = {
        position: shardings.place(wish.sharding, wish.shape, group.members)
        for position, wish in enumerate(wishes)
        if _can_spread(wish, group)
    }
    # Unreplicated arrays take part in the balance, so that a shard is read where it was written.
    sizes = [(held, dtypes.ITEMSIZE[wishes[position].dtype]) for position, held in placed.items()]
    owners = dict(zip(placed, placement.balance(sizes, group.size)))
    chosen = [position for position, held in placed.items() if held.holders.shape[1] > 1]
    if sum(wishes[position].array.nbytes for position in chosen) < _WORTH_COMPILING:
        chosen = [position for position in chosen if wishes[position].spread]
    stacks = {}
    for position in chosen:
        wish = wishes[position]
        layout = Layout(placed[position].bounds, (), owners[position].astype("<u4").tobytes())
        devices = {box: d for d, box in shardings.local_boxes(wish.sharding, wish.shape).items()}
        reads = {d: box for box, d in devices.items() if layout.owners_of(box) == {group.rank}}
        sharding, replicas = _stacked(wish.sharding)
        stacks[position] = Stack(sharding, (replicas, *wish.shape), reads)
    return stacks


def _can_spread(wish: Wish, group: Group) -> bool:
    if not isinstance(wish.sharding, NamedSharding) or wish.inline is not None or 0 in wish.shape:
        return False
    dtype = dtypes.numpy_dtype(wish.dtype, "")
    whole_bytes = dtype.kind in "biuf" or wish.dtype == "bfloat16" or "float8" in wish.dtype
    saved = shardings.describe(wish.sharding)
    plain = saved is not None and saved.memory_kind is None
    return whole_bytes and plain and _processes(wish.sharding.mesh) == group.members


@functools.lru_cache(maxsize=64)
def _processes(mesh: Mesh) -> tuple[int, ...]:
    return tuple(sorted({device.process_index for device in mesh.devices.flat}))


@functools.lru_cache(maxsize=1024)
def _stacked(sharding: Any) -> tuple[NamedSharding, int]:
    used = {axis for axes in shardings.spec_axes(sharding.spec) for axis in axes}
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    spare = tuple(axis for axis in mesh.axis_names if axis not in used)
    replicas = math.prod(mesh.shape[axis] for axis in spare)
    return NamedSharding(mesh, PartitionSpec(spare, *sharding.spec)), replicas


@functools.lru_cache(maxsize=64)
def _summing(shardings: tuple[NamedSharding, ...], kinds: tuple[np.dtype, ...]) -> Any:
    def weft_spread(stacks: list[jax.Array]) -> tuple[jax.Array, ...]:
        sums = [jnp.sum(stack, axis=0, dtype=stack.dtype) for stack in stacks]
        return tuple(total.view(kind) for total, kind in zip(sums, kinds))

    return jax.jit(weft_spread, out_shardings=shardings)


def spread(wishes: Sequence[Wish], stacks: list[jax.Array]) -> Iterator[jax.Array]:
    """The arrays that the stacks, which share a mesh, stand for. Every process must call this."""
    mesh = stacks[0].sharding.mesh
    outs = tuple(NamedSharding(mesh, wish.sharding.spec) for wish in wishes)
    kinds = tuple(dtypes.numpy_dtype(wish.dtype, "") for wish in wishes)
    with jax.set_mesh(mesh):
        arrays = jax.block_until_ready(_summing(outs, kinds)(stacks))
    for wish, array in zip(wishes, arrays):
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(wish.shape, wish.sharding, shards)
        yield array if wish.layout is None else jax.device_put(array, wish.format)
