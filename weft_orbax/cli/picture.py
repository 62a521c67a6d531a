"""How an array was sharded, in words and as a picture."""

import math

import numpy as np

from weft_orbax.cli import output
from weft_orbax.core.geometry import Layout
from weft_orbax.core.leaves import ArrayInfo

_MOST_ROWS = 8
_COLUMN_WIDTH = 16


def sharding_text(array: ArrayInfo) -> str:
    """Such as `[data=4, -]`: the mesh axes that split each array axis, with their sizes."""
    sharding = array.sharding
    if not sharding or not sharding.axes:
        return ""
    if not any(sharding.spec):
        return f"replicated on {output.counted(math.prod(sharding.mesh), 'device')}"
    sizes = dict(zip(sharding.axes, sharding.mesh))
    spec = [*sharding.spec, *[()] * (len(array.shape) - len(sharding.spec))]
    axes = [" ".join(f"{name}={sizes.get(name)}" for name in names) or "-" for names in spec]
    return f"[{', '.join(axes)}]"


def devices(array: ArrayInfo, layout: Layout) -> dict[int, list[int]]:
    """The devices that held each shard, by its row-major number, if the sharding tells."""
    sharding, counts = array.sharding, layout.owner_grid.shape
    if not sharding or len(sharding.devices) != math.prod(sharding.mesh):
        return {}
    sizes = dict(zip(sharding.axes, sharding.mesh))
    spec = [*sharding.spec, *[()] * (len(counts) - len(sharding.spec))]
    fits = counts == tuple(math.prod(sizes.get(name, 0) for name in names) for names in spec)
    if not fits or min(sharding.mesh, default=1) < 1 or 0 in counts:
        return {}
    held: dict[int, list[int]] = {}
    for device, place in zip(sharding.devices, np.ndindex(sharding.mesh)):
        position, number = dict(zip(sharding.axes, place)), 0
        for name in (name for names in spec for name in names):
            number = number * sizes[name] + position[name]
        held.setdefault(number, []).append(device)
    return held


def draw(array: ArrayInfo, layout: Layout) -> None:
    """A cell for each shard, over the two axes that are split most."""
    from rich import box
    from rich.table import Table

    counts, held = layout.owner_grid.shape, devices(array, layout)
    axes = sorted(sorted(range(len(counts)), key=lambda axis: -counts[axis])[:2])
    down, across = [None] * (2 - len(axes)) + axes
    console = output.console()

    def spans(axis: int | None, most: int) -> list[tuple[int | None, str]]:
        if axis is None:
            return [(0, "")]
        cuts = layout.bounds[axis]
        picked = (
            range(counts[axis])
            if counts[axis] <= most
            else [*range(most - 2), None, counts[axis] - 1]
        )
        return [(i, "..." if i is None else f"{cuts[i]}:{cuts[i + 1]}") for i in picked]

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return "..."
        at = tuple(row if a == down else column if a == across else 0 for a in range(len(counts)))
        process = f"process {layout.owner_grid[at]}"
        ids = held.get(int(np.ravel_multi_index(at, counts)) if at else 0)
        if not ids:
            return process
        listed = ",".join(map(str, ids[:4])) + ",..." * (len(ids) > 4)
        return f"device {listed}\n{process}"

    columns = spans(across, max(console.width // _COLUMN_WIDTH - 1, 4))
    grid = Table(box=box.SQUARE, show_lines=True)
    grid.add_column(justify="right", vertical="middle", style="bold", overflow="fold")
    for _, label in columns:
        grid.add_column(label, justify="center", overflow="fold")
    for row, label in spans(down, _MOST_ROWS):
        grid.add_row(label, *(cell(row, column) for column, _ in columns))

    facts = [
        output.counted(math.prod(counts), "shard"),
        f"tiles of up to {list(map(min, layout.cell, array.shape))}",
    ]
    if down is not None:
        facts.append(f"axis {down} runs down and axis {across} across")
    if hidden := [axis for axis, count in enumerate(counts) if count > 1 and axis not in axes]:
        facts.append(f"only the first shard on axes {hidden} is drawn")
    output.say()
    output.say("; ".join(facts))
    console.print(grid, soft_wrap=False)
