"""Making the restored leaves: reading each device's box, and handing it to JAX."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from weft_orbax.core import buffers, casts, dtypes, geometry
from weft_orbax.core.geometry import Box
from weft_orbax.core.options import Options
from weft_orbax.core.source import Request, Source
from weft_orbax.core.stats import Meter
from weft_orbax.errors import CorruptError
from weft_orbax.orbax import shardings, snapshot, spread
from weft_orbax.orbax.group import Group
from weft_orbax.orbax.wishes import Wish


def load(
    source: Source, wishes: Sequence[Wish], options: Options, meter: Meter, group: Group
) -> list[Any]:
    """The leaves. Every process of the group calls this, inside `sharing_failure`."""
    casts.log_narrowing(
        [(wish.array, wish.dtype) for wish in wishes if wish.inline is None], source.path
    )
    loader = _Loader(source, wishes, spread.choose(wishes, group), options, meter)
    results = loader.read()

    def same_save(identities: list[str]) -> str:
        if len(set(identities)) > 1:
            raise CorruptError(f"{source.path}: replaced while the processes were opening it")
        return ""

    # Before any collective, which a process that had failed would leave hanging.
    group.agree("read", source.identity, str, same_save)
    with meter.phase("place"):
        for batch in loader.batches(list(loader.stacks), staged_only=False):
            for _, run in itertools.groupby(batch, lambda i: loader.stacks[i].sharding.mesh):
                positions = list(run)
                stacks = [results[position] for position in positions]
                for position, array in zip(
                    positions, spread.spread([wishes[i] for i in positions], stacks)
                ):
                    results[position] = array
        return [_finished(wish, result) for wish, result in zip(wishes, results)]


def _finished(wish: Wish, result: Any) -> Any:
    if wish.kind is jax.Array:
        return jax.random.wrap_key_data(result, impl=wish.prng) if wish.prng else result
    if wish.kind is np.ndarray:
        return result
    return result[()] if wish.kind is np.generic else wish.kind(result.item())


class _Loader:
    def __init__(
        self,
        source: Source,
        wishes: Sequence[Wish],
        stacks: dict[int, spread.Stack],
        options: Options,
        meter: Meter,
    ) -> None:
        self._source = source
        self._wishes = wishes
        self.stacks = stacks
        self._meter = meter
        # One batch is read while the one before is transferred.
        self._batch_bytes = options.staging_bytes // 2

    def _boxes(self, position: int) -> dict[Any, Box]:
        """What to read, by device."""
        wish = self._wishes[position]
        if position in self.stacks:
            return self.stacks[position].reads
        if wish.kind is jax.Array:
            return shardings.local_boxes(wish.sharding, wish.shape)
        return {None: geometry.whole(wish.shape)}

    def _staged(self, position: int) -> bool:
        """Whether its host buffers are temporary. Otherwise they become the result."""
        wish = self._wishes[position]
        return wish.kind is jax.Array and not snapshot.is_host(next(iter(wish.sharding.device_set)))

    def _bytes(self, position: int) -> int:
        wish = self._wishes[position]
        shards = len(set(shardings.local_boxes(wish.sharding, wish.shape).values()))
        return (
            shards * math.prod(wish.sharding.shard_shape(wish.shape)) * dtypes.ITEMSIZE[wish.dtype]
        )

    def batches(self, positions: Sequence[int], staged_only: bool) -> Iterator[list[int]]:
        batch: list[int] = []
        room = self._batch_bytes
        for position in positions:
            size = self._bytes(position) if not staged_only or self._staged(position) else 0
            if size > room and batch:
                yield batch
                batch, room = [], self._batch_bytes
            batch.append(position)
            room -= size
        if batch:
            yield batch

    def read(self) -> list[Any]:
        results: list[Any] = []
        moving: list[Any] = []
        for batch in self.batches(range(len(self._wishes)), staged_only=True):
            if self._staged(batch[0]) and self._bytes(batch[0]) > self._batch_bytes:
                made = [self._streamed(batch[0])]
            else:
                wanted = [(i, box) for i in batch for box in dict.fromkeys(self._boxes(i).values())]
                blocks: dict[int, dict[Box, np.ndarray]] = {position: {} for position in batch}
                for (position, box), block in zip(wanted, self._fill(wanted)):
                    blocks[position][box] = block
                with self._meter.phase("place"):
                    made = [self._placed(position, blocks.pop(position)) for position in batch]
            with self._meter.phase("place"):
                jax.block_until_ready(moving)
            moving = [array for position, array in zip(batch, made) if self._staged(position)]
            results += made
        jax.block_until_ready(moving)
        return results

    def _fill(self, wanted: list[tuple[int, Box]]) -> list[np.ndarray]:
        """A host array for each (position, box). What lies beyond the stored shape is zero."""
        where, wishes = self._source.path, self._wishes
        forms = [(geometry.shape_of(b), dtypes.numpy_dtype(wishes[i].dtype, "")) for i, b in wanted]
        blocks = buffers.allocate(forms, where)
        requests = []
        for (position, box), block in zip(wanted, blocks):
            wish = wishes[position]
            if wish.shape != wish.array.shape:
                dtypes.bits(block)[...] = dtypes.bits(casts.convert(np.zeros(()), block.dtype))
                stored = geometry.intersect(box, geometry.whole(wish.array.shape))
                if stored is None:
                    continue
                box, block = stored, block[geometry.within(stored, box)]
            cast = casts.choose(wish.array, wish.dtype, where, wish.explicit)
            request = Request(wish.array, box, block, cast)
            if wish.inline is None:
                requests.append(request)
            else:
                part = wish.inline[geometry.within(box, geometry.whole(wish.array.shape))]
                request.put((...,), dtypes.bits(part))
        self._source.read(requests, self._meter)
        return blocks

    def _placed(self, position: int, blocks: dict[Box, np.ndarray]) -> Any:
        wish = self._wishes[position]
        if wish.kind is not jax.Array:
            return blocks.popitem()[1]
        if stack := self.stacks.get(position):
            shards = {
                d: jax.device_put(dtypes.bits(blocks[b])[None], d) for d, b in stack.reads.items()
            }
            return self._stacked(position, shards)
        by_index = {
            index: blocks[box] for index, box in _box_keys(wish.sharding, wish.shape).items()
        }
        dtype = dtypes.numpy_dtype(wish.dtype, "")
        return jax.make_array_from_callback(
            wish.shape, wish.format, lambda index: by_index[_key(index)], dtype
        )

    def _stacked(self, position: int, shards: dict[jax.Device, jax.Array]) -> jax.Array:
        stack, itemsize = self.stacks[position], dtypes.ITEMSIZE[self._wishes[position].dtype]
        shape = stack.sharding.shard_shape(stack.shape)
        with jax.set_mesh(None):
            everywhere = [
                shards[d] if d in shards else jnp.zeros(shape, dtypes.CARRIER[itemsize], device=d)
                for d in stack.sharding.addressable_devices
            ]
        return jax.make_array_from_single_device_arrays(stack.shape, stack.sharding, everywhere)

    def _streamed(self, position: int) -> jax.Array:
        """An array too large to stage on the host: each shard is put together on its device."""
        wish, boxes, stacked = (
            self._wishes[position],
            self._boxes(position),
            position in self.stacks,
        )
        itemsize = dtypes.ITEMSIZE[wish.dtype]
        dtype = dtypes.CARRIER[itemsize] if stacked else dtypes.numpy_dtype(wish.dtype, "")
        shards: dict[jax.Device, jax.Array] = {}
        with jax.set_mesh(None):
            for box in dict.fromkeys(boxes.values()):
                shape, devices = geometry.shape_of(box), [d for d in boxes if boxes[d] == box]
                shards |= {d: jnp.zeros((1,) * stacked + shape, dtype, device=d) for d in devices}
                for slab in geometry.slabs(shape, self._batch_bytes // itemsize):
                    moved = tuple((base + a, base + b) for (a, b), (base, _) in zip(slab, box))
                    block = self._fill([(position, moved)])[0].view(dtype)[(None,) * stacked]
                    corner = (0,) * stacked + tuple(start for start, _ in slab)
                    jax.block_until_ready([shards[device] for device in devices])
                    for device in devices:
                        shards[device] = _paste(
                            shards[device], jax.device_put(block, device), corner
                        )
        if stacked:
            return self._stacked(position, shards)
        kind = wish.sharding.memory_kind
        homes = [shardings.single_device(device, memory_kind=kind) for device in shards]
        placed = jax.device_put(list(shards.values()), homes)
        array = jax.make_array_from_single_device_arrays(
            wish.shape, wish.sharding, placed, dtype=dtype
        )
        return array if wish.layout is None else jax.device_put(array, wish.format)


_paste = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def _key(index: Any) -> tuple[int, ...]:
    """A shard's corner. It identifies the shard, and unlike a slice it can be hashed."""
    return tuple([part.start or 0 for part in index])


@functools.lru_cache(maxsize=1024)
def _box_keys(sharding: jax.sharding.Sharding, shape: geometry.Shape) -> dict[tuple[int, ...], Box]:
    boxes = shardings.local_boxes(sharding, shape).values()
    return {tuple(start for start, _ in box): box for box in boxes}
