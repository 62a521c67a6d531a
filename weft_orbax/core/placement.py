"""Which processes hold each shard of an array, and which one of them writes it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from weft_orbax.core import geometry
from weft_orbax.core.geometry import Bounds, Box, Shape
from weft_orbax.errors import LimitError, MismatchError

MAX_SHARDS = 1 << 22
_SLACK = 0.005


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """Arrays that are laid out alike should share one of these: it caches the work."""

    bounds: Bounds
    holders: np.ndarray
    """Ranks, as [shard, replica]. A shard with fewer replicas than the others repeats some."""

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The elements in each shard."""
        sizes = np.ones(1)
        for cuts in self.bounds:
            sizes = np.outer(sizes, np.diff(cuts)).ravel()
        return sizes

    @functools.cached_property
    def rounds(self) -> list[np.ndarray]:
        """The shards, in groups within which no two have the same holders."""
        seen: dict[bytes, int] = {}
        turns = np.zeros(len(self.holders), int)
        for shard, ranks in enumerate(map(np.ndarray.tobytes, self.holders)):
            turns[shard] = seen[ranks] = seen.get(ranks, -1) + 1
        return [np.flatnonzero(turns == turn) for turn in range(turns.max(initial=-1) + 1)]


def place(shape: Shape, domains: Iterable[tuple[Box, int]], where: str) -> Placement:
    """The placement of an array from (index domain, rank) pairs, which must cover it exactly.

    Domains that don't form a grid are cut along each other's edges until they do.
    """
    held: dict[Box, set[int]] = {}
    for box, rank in domains:
        if 0 not in geometry.shape_of(box):
            held.setdefault(box, set()).add(rank)
    for box in held:
        if len(box) != len(shape) or geometry.intersect(box, geometry.whole(shape)) != box:
            raise MismatchError(f"{where}: the shard {list(box)} lies outside {list(shape)}")
    bounds = tuple(
        tuple(sorted({0, length}.union(*(box[axis] for box in held))))
        for axis, length in enumerate(shape)
    )
    counts = [len(cuts) - 1 for cuts in bounds]
    if math.prod(counts) > MAX_SHARDS:
        raise LimitError(f"{where}: more than {MAX_SHARDS} shards")
    replicas = max(map(len, held.values()), default=1)
    holders = np.full((*counts, replicas), -1, np.int32)
    positions = [{cut: position for position, cut in enumerate(cuts)} for cuts in bounds]
    for box, ranks in held.items():
        holders[tuple(slice(at[a], at[b]) for at, (a, b) in zip(positions, box))] = (
            sorted(ranks) * replicas
        )[:replicas]
    if np.any(holders < 0):
        raise MismatchError(f"{where}: the shards leave a hole in {list(shape)}")
    if sum(math.prod(geometry.shape_of(box)) for box in held) != math.prod(shape):
        raise MismatchError(f"{where}: the shards overlap")
    return Placement(bounds, holders.reshape(-1, replicas))


@functools.lru_cache(maxsize=1024)
def on_first(shape: Shape) -> Placement:
    """The placement of an array that rank 0 writes whole."""
    return place(shape, [(geometry.whole(shape), 0)], "")


def balance(arrays: Sequence[tuple[Placement, int]], ranks: int) -> list[np.ndarray]:
    """For each (placement, itemsize), the rank that handles each shard.

    Shards with one holder go first, as they leave no choice. Then the largest go first, each to
    the first holder that has about the fewest bytes so far. The slack keeps small arrays
    together: a reader that needs them all would otherwise fetch every host's index part.
    """
    owners = [placement.holders[:, 0] for placement, _ in arrays]
    choices = [i for i, (placement, _) in enumerate(arrays) if placement.holders.shape[1] > 1]
    if not choices:
        return owners
    load = np.zeros(ranks)
    slack = _SLACK * sum(held.sizes.sum() * itemsize for held, itemsize in arrays) / ranks
    for placement, itemsize in arrays:
        if placement.holders.shape[1] == 1:
            load += np.bincount(placement.holders[:, 0], placement.sizes * itemsize, ranks)
    for i in sorted(choices, key=lambda i: -arrays[i][0].sizes.max() * arrays[i][1]):
        placement, itemsize = arrays[i]
        owners[i] = chosen = np.empty(len(placement.holders), np.int32)
        for shards in placement.rounds:
            holders = placement.holders[shards]
            loads = load[holders]
            near_least = loads <= loads.min(axis=1, keepdims=True) + slack
            chosen[shards] = holders[np.arange(len(shards)), near_least.argmax(axis=1)]
            load += np.bincount(chosen[shards], placement.sizes[shards] * itemsize, ranks)
    return owners
