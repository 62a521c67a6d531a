"""What the ranks of a save agree on before they write: the leaves, and who has which shard."""

import dataclasses
import functools
from typing import Any, NamedTuple

from blake3 import blake3
from torch.distributed.checkpoint import SavePlan, SavePlanner

from weft_orbax.core import names, placement
from weft_orbax.core.geometry import Shape
from weft_orbax.core.placement import Placement
from weft_orbax.core.tree import Key, Path
from weft_orbax.dcp import tensors
from weft_orbax.errors import MismatchError, UnsupportedError


class Entry(NamedTuple):
    """It has no dtype: a cached plan outlives a change of dtype."""

    keys: tuple[str | int, ...]
    shape: Shape | None
    """None for a value."""
    placement: Placement | None


@dataclasses.dataclass
class Outline:
    """A planner that caches plans gives each rank its copy of this again, save after save."""

    entries: dict[str, Entry]
    ranks: int
    seed: str = dataclasses.field(default_factory=names.new_id)
    saves: int = 0

    def next_save(self) -> str:
        """A new save's id. Every rank gets the same one, though no message passes."""
        self.saves += 1
        return blake3(f"{self.seed}.{self.saves}".encode()).hexdigest(len(self.seed) // 2)


@functools.lru_cache(maxsize=4096)
def _key(name: str | int) -> Key:
    return Key("list" if isinstance(name, int) else "dict", name)


def path_of(keys: tuple[str | int, ...]) -> Path:
    return tuple(map(_key, keys))


def keys_of(name: str, mappings: Any) -> tuple[str | int, ...]:
    """Where DCP's flat name sat in the nested state dict, if the planner's data says so."""
    keys = mappings.get(name) if isinstance(mappings, dict) else None
    return keys if isinstance(keys, tuple) and ".".join(map(str, keys)) == name else (name,)


def attach(plans: list[SavePlan], where: str) -> list[SavePlan]:
    """The plans, each with the outline of them all as its storage data."""
    if not any(plan.usable for plan in plans):
        return plans
    plans = _in_full(plans, where)
    outline = Outline(_entries(plans, where), len(plans))
    return [dataclasses.replace(plan, storage_data=outline) for plan in plans]


def _in_full(plans: list[SavePlan], where: str) -> list[SavePlan]:
    """Fills in the plans that a caching planner left out because they haven't changed."""
    if all(plan.usable for plan in plans):
        return plans
    for cached in SavePlanner._cached_global_plan.values():
        if any(plan is other for plan, other in zip(plans, cached)):
            return cached
    raise UnsupportedError(f"{where}: the planner left out some ranks' plans; turn its caching off")


def _entries(plans: list[SavePlan], where: str) -> dict[str, Entry]:
    mappings: dict[str, Any] = {}
    shapes: dict[str, Any] = {}
    chunks: dict[str, list[tuple[Any, Any, int]]] = {}
    for rank, plan in enumerate(plans):
        if isinstance(plan.planner_data, dict):
            mappings |= plan.planner_data
        for item in plan.items:
            name, data = item.index.fqn, item.tensor_data
            shape = data.size if data else None
            if shapes.setdefault(name, shape) != shape:
                raise MismatchError(
                    f"{where}: {name}: its shape is {shape} on rank {rank}, "
                    f"and {shapes[name]} on another"
                )
            if data:
                chunks.setdefault(name, []).append((data.chunk.offsets, data.chunk.sizes, rank))

    entries = {}
    placed: dict[object, tuple[Shape, Placement]] = {}
    # Deduplication scatters the items over the ranks; the mappings keep the state dict's order.
    for name in [name for name in mappings | shapes if name in shapes]:
        if name not in chunks:
            entries[name] = Entry(keys_of(name, mappings), None, None)
            continue
        form = (shapes[name], *chunks[name])
        if form not in placed:
            size = tuple(shapes[name])
            domains = [(tensors.box_at(at, sizes), rank) for at, sizes, rank in chunks[name]]
            placed[form] = size, placement.place(size, domains, f"{where}: {name}")
        entries[name] = Entry(keys_of(name, mappings), *placed[form])
    return entries
