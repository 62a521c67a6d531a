"""Getting a state's shards out of the user's hands, so that training can go on."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from weft_orbax.core import buffers
from weft_orbax.core.dtypes import bits
from weft_orbax.core.write import Shard
from weft_orbax.orbax import shardings

_ROOM_FACTOR = 2
_TRANSFER_BYTES = 256 << 20

_saved_before = threading.Event()


def is_host(device: jax.Device) -> bool:
    """Whether NumPy can view the device's buffers. A view keeps its bytes safe from donation."""
    return device.platform == "cpu"


def memory_stats(device: jax.Device) -> dict[str, int]:
    return device.memory_stats() or {}


class Snapshot:
    """The shards that this process writes, each with a NumPy or single-device JAX array.

    No more than `limit` bytes are copied to the host at once. What doesn't fit is written from
    where it lies, and the user must then wait for `released`.
    """

    def __init__(self, views: list[Shard], loose: Sequence[Shard], limit: int) -> None:
        """`views` are safe as they are. The user may change or donate the `loose` ones."""
        self.released = threading.Event()
        self._ready = views
        on_device = [shard for shard in loose if isinstance(shard.data, jax.Array)]
        copies = _device_copies(on_device)
        if copies:
            loose = [shard for shard in loose if not isinstance(shard.data, jax.Array)]
        self._borrowed, self._copied = _stages(loose, limit), _stages(copies, limit)
        self._last: list[Shard] = []
        if self._borrowed and _size(self._borrowed[-1]) <= limit:
            self._last = self._borrowed.pop()
        if not self._borrowed:
            self._release()

    def _release(self) -> None:
        self._ready += _to_host(self._last, copy=True)
        self.released.set()

    def stages(self) -> Iterator[list[Shard]]:
        """Lists of host shards, each to be written before the next is asked for."""
        while self._borrowed:
            yield _to_host(self._borrowed.popleft(), copy=False)
        if not self.released.is_set():
            self._release()
        # Device copies drain first, if the host has room: training may want the memory back.
        if len(self._copied) == 1:
            self._ready += _to_host(self._copied.pop(), copy=False)
        self._ready.sort(key=lambda shard: shard.leaf)
        yield _emptied(self._ready)
        while self._copied:
            yield _to_host(self._copied.popleft(), copy=False)
        _saved_before.set()

    def drop(self) -> None:
        for held in (self._ready, self._last, self._borrowed, self._copied):
            held.clear()
        self.released.set()


def _emptied(shards: list[Shard]) -> list[Shard]:
    taken = shards.copy()
    shards.clear()
    return taken


def _data(shard: Shard) -> Any:
    return shard.data


def _size(shards: Sequence[Shard]) -> int:
    return sum(_data(shard).nbytes for shard in shards)


def _stages(shards: Sequence[Shard], limit: float) -> deque[list[Shard]]:
    """Runs of at most `limit` bytes, or of one larger shard. The last is the fullest."""
    stages: deque[list[Shard]] = deque()
    room = -math.inf
    for shard in reversed(shards):
        size = _data(shard).nbytes
        if size > room:
            stages.appendleft([])
            room = limit
        stages[0].append(shard)
        room -= size
    return deque(stage[::-1] for stage in stages)


def _device_copies(shards: Sequence[Shard]) -> list[Shard]:
    """Copies on the devices, if every one has ample room for them, and otherwise none."""
    # Before the first save there may have been no training step, and so no true peak.
    if not shards or not _saved_before.is_set():
        return []
    needs: dict[jax.Device, int] = {}
    for data in map(_data, shards):
        if (
            data.sharding.memory_kind
            != (device := next(iter(data.devices()))).default_memory().kind
        ):
            return []
        needs[device] = needs.get(device, 0) + data.nbytes
    for device, need in needs.items():
        stats = memory_stats(device)
        if (
            stats.get("bytes_limit", 0) - stats.get("peak_bytes_in_use", math.inf)
            < _ROOM_FACTOR * need
        ):
            return []
    try:
        copies = jax.device_put([shard.data for shard in shards], may_alias=False)
    except jax.errors.JaxRuntimeError:  # The free memory was too fragmented after all.
        return []
    return [shard._replace(data=copy) for shard, copy in zip(shards, copies)]


def _to_host(shards: list[Shard], copy: bool) -> list[Shard]:
    """The shards with NumPy data, copied if `copy`. It empties the list, freeing it as it goes."""
    done = [shard for shard in shards if isinstance(shard.data, np.ndarray)]
    if copy:
        rooms = buffers.allocate([(_data(s).shape, _data(s).dtype) for s in done], "snapshot")
        for shard, room in zip(done, rooms):
            bits(room)[...] = bits(_data(shard))
        done = [shard._replace(data=room) for shard, room in zip(done, rooms)]
    pending = _stages(
        [s for s in _emptied(shards) if isinstance(s.data, jax.Array)], _TRANSFER_BYTES
    )
    moving: deque[tuple[list[Shard], list[jax.Array]]] = deque()
    while pending or moving:
        while pending and len(moving) < 2:
            batch = pending.popleft()
            arrays = [_data(shard) for shard in batch]
            # An array that is offloaded to pinned memory would otherwise stay the user's buffer.
            homes = [_pinned(array) for array in arrays]
            moving.append((batch, jax.device_put(arrays, homes, may_alias=False)))
        batch, pinned = moving.popleft()
        done += [shard._replace(data=np.asarray(array)) for shard, array in zip(batch, pinned)]
    return done


def _pinned(array: jax.Array) -> jax.sharding.Sharding:
    """Pinned host memory, to which a device transfers many times faster than to NumPy's."""
    (device,) = array.devices()
    kinds = [memory.kind for memory in device.addressable_memories()]
    kind = "pinned_host" if "pinned_host" in kinds else None
    return shardings.single_device(device, memory_kind=kind)
