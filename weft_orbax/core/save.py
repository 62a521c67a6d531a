"""A whole save by one process."""

from collections.abc import Sequence
from typing import Any

from weft_orbax.core import geometry, placement
from weft_orbax.core.commit import Destination, commit
from weft_orbax.core.leaves import ArrayInfo, Leaf
from weft_orbax.core.plan import make_plan
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.core.write import Shard, Sliceable, Writer


def save_leaves(
    to: Destination, leaves: Sequence[tuple[Leaf, Sliceable | None]], metadata: Any = None
) -> Stats:
    """Saves each leaf. An array comes with its data, which is asked for a tile at a time."""
    meter = Meter(to.options.progress)
    with meter.phase("plan"):
        placed = [
            (leaf, placement.on_first(leaf.shape) if isinstance(leaf, ArrayInfo) else None)
            for leaf, _ in leaves
        ]
        plan = make_plan(placed, 1, to.options, to.final.path, metadata)
    with Writer(to, plan, 0, meter) as writer:
        writer.write(
            Shard(position, geometry.whole(leaf.shape), data)
            for position, (leaf, data) in enumerate(leaves)
            if isinstance(leaf, ArrayInfo) and data is not None
        )
        receipt = writer.finish()
    commit(to, plan, [receipt], meter)
    return meter.stats
