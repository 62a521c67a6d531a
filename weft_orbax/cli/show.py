"""show: a checkpoint's tree, or one array."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
import typer

from weft_orbax.cli import output, picture, places
from weft_orbax.cli.output import Cell, Json, counted, size
from weft_orbax.convert.subtree import is_under, select
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.read import Reader
from weft_orbax.core.source import Source
from weft_orbax.core.tree import MAX_DEPTH
from weft_orbax.sources import natural

_GUIDES = ("├─ ", "└─ ", "│  ")
_ASCII_GUIDES = ("|- ", "`- ", "|  ")


@dataclasses.dataclass
class _Node:
    """Nodes are equal if they would print alike."""

    rows: list[list[str]] = dataclasses.field(default_factory=list)
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)


def show(
    path: Annotated[str, typer.Argument(help="A checkpoint in any format, a step or a run.")],
    name: Annotated[
        str | None, typer.Argument(help="A subtree, or one array to draw the shards of.")
    ] = None,
    allow_pickle: places.AllowPickle = False,
    json: Json = False,
) -> None:
    """Show the tree with shapes, dtypes, shardings and sizes, or one array's shards."""
    sources = list(places.open_items(path, allow_pickle).values())
    if name is None:
        shown = [(source, source.leaves) for source in sources]
    else:
        holders = [s for s in sources if any(is_under(leaf, name) for leaf in s.leaves)]
        shown = [(source, select(source, name)) for source in holders or sources]
    if json:
        output.emit({"checkpoints": [_document(source, leaves, name) for source, leaves in shown]})
        return
    for position, (source, leaves) in enumerate(shown):
        if position:
            output.say()
        _print(source, leaves)
        if (array := _single(leaves, name)) and isinstance(source, Reader) and array.nbytes:
            picture.draw(array, source.layout(array))


def _single(leaves: Sequence[Leaf], name: str | None) -> ArrayInfo | None:
    one = name is not None and len(leaves) == 1
    return leaves[0] if one and isinstance(leaves[0], ArrayInfo) else None


def _document(source: Source, leaves: Sequence[Leaf], name: str | None) -> dict[str, Any]:
    entries = [describe(leaf) for leaf in leaves]
    if (array := _single(leaves, name)) and isinstance(source, Reader):
        layout = source.layout(array)
        devices = picture.devices(array, layout)
        entries[0]["tile_shape"] = layout.cell
        entries[0]["shards"] = [
            {"box": box, "process": process, "devices": devices.get(number)}
            for number, (box, process) in enumerate(layout.shards())
        ]
    return {
        "path": source.path,
        "logical_bytes": sum(leaf.nbytes for leaf in leaves if isinstance(leaf, ArrayInfo)),
        "fingerprint": source.fingerprint,
        "metadata": source.metadata,
        "leaves": entries,
    }


def describe(leaf: Leaf) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": leaf.name, "keys": [key.name for key in leaf.path]}
    if isinstance(leaf, Value):
        return entry | {"value": leaf.value}
    sharding = leaf.sharding and msgspec.structs.asdict(leaf.sharding)
    return entry | {
        "dtype": leaf.dtype,
        "shape": leaf.shape,
        "bytes": leaf.nbytes,
        "sharding": sharding,
    }


def _print(source: Source, leaves: Sequence[Leaf]) -> None:
    arrays = [leaf for leaf in leaves if isinstance(leaf, ArrayInfo)]
    elements = sum(math.prod(array.shape) for array in arrays)
    total = size(sum(array.nbytes for array in arrays))
    output.say(source.path, "bold")
    output.say(f"{counted(len(arrays), 'array')}, {counted(elements, 'element')}, {total}")
    if source.fingerprint is not None:
        output.say(f"fingerprint: {source.fingerprint}")
    if source.metadata:
        output.say(f"metadata: {output.brief(source.metadata, 200)}")
    output.say()
    top = _Node()
    for leaf in leaves:
        node = top
        for part in leaf.name.split(".", MAX_DEPTH):
            node = node.children.setdefault(part, _Node())
        node.rows.append(_columns(leaf))
    guides = _ASCII_GUIDES if output.console().options.ascii_only else _GUIDES
    output.table(list(_lines(top, None, guides)), right=[2])


def _columns(leaf: Leaf) -> list[str]:
    if isinstance(leaf, Value):
        return [output.brief(leaf.value, 30)]
    notes = [picture.sharding_text(leaf), leaf.prng and f"{leaf.prng} keys"]
    return [str(leaf), size(leaf.nbytes), ", ".join(filter(None, notes))]


def _lines(parent: _Node, indent: str | None, guides: Sequence[str]) -> Iterator[list[Cell]]:
    fork, end, bar = guides
    branches = list(_folded(parent.children))
    for position, (label, node) in enumerate(branches, 1):
        while not node.rows and len(only := list(_folded(node.children))) == 1:
            label, node = f"{label}.{only[0][0]}", only[0][1]
        last = position == len(branches)
        lead = "" if indent is None else indent + (end if last else fork)
        for row in node.rows or [[]]:
            yield [lead + label, *zip(row, ("cyan", "", "dim"))]
        if node.children:
            deeper = "" if indent is None else indent + ("   " if last else bar)
            yield from _lines(node, deeper, guides)


def _folded(children: dict[str, _Node]) -> Iterator[tuple[str, _Node]]:
    """The children in order, with a run of like, numbered ones as one: `{0..29}`."""

    def likeness(pair: tuple[int, str]) -> object:
        position, name = pair
        numbered = name.isdecimal() and len(name) < 10 and name == str(int(name))
        return (int(name) - position, children[name]) if numbered else name

    for _, group in itertools.groupby(enumerate(sorted(children, key=natural)), likeness):
        first, *rest = [name for _, name in group]
        yield f"{{{first}..{rest[-1]}}}" if rest else first, children[first]
