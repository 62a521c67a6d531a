"""diff."""

import collections
import dataclasses
import math
from typing import Annotated

import typer

from weft_orbax.cli import output, places
from weft_orbax.cli.output import Cell, Json
from weft_orbax.cli.show import describe
from weft_orbax.core import diff as content
from weft_orbax.core.diff import Difference
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter
from weft_orbax.errors import UnsupportedError

_STYLES = {"added": "green", "removed": "red", "changed": "yellow"}

Side = Annotated[str, typer.Argument(help="A checkpoint in any format, a step or a run.")]


def diff(
    old: Side, new: Side, allow_pickle: places.AllowPickle = False, json: Json = False
) -> None:
    """List added, removed and changed arrays, across meshes, frameworks and formats."""
    pairs = _paired(places.open_items(old, allow_pickle), places.open_items(new, allow_pickle))
    found: list[Difference] = []
    with output.progress("Comparing") as report:
        meter = Meter(report)
        for prefix, a, b in pairs:
            found += [
                dataclasses.replace(d, name=prefix + d.name) for d in content.diff(a, b, meter)
            ]
    if json:
        rows = [
            vars(d) | {"old": d.old and describe(d.old), "new": d.new and describe(d.new)}
            for d in found
        ]
        output.emit(
            {"same": not found, "differences": rows, "skipped_bytes": meter.stats.shared_bytes}
        )
    else:
        output.table([_line(difference) for difference in found])
        kinds = collections.Counter[str](difference.kind for difference in found)
        summary = (
            ", ".join(f"{kinds[kind]} {kind}" for kind in _STYLES) if found else "No differences"
        )
        if skipped := meter.stats.shared_bytes:
            summary += f" ({output.size(skipped)} matched by tile id, unread)"
        output.say(summary, "bold")
    if found:
        raise typer.Exit(output.FAULT)


def _paired(old: dict[str, Source], new: dict[str, Source]) -> list[tuple[str, Source, Source]]:
    if len(old) == len(new) == 1:
        return [("", a, b) for a, b in zip(old.values(), new.values())]
    if old.keys() != new.keys():
        paths = ", ".join(source.path for source in (*old.values(), *new.values()))
        raise UnsupportedError(f"the two sides have different items; name two of {paths}")
    return [(f"{item}/", old[item], new[item]) for item in old]


def _line(difference: Difference) -> list[Cell]:
    sides = [_text(leaf) for leaf in (difference.old, difference.new) if leaf]
    line: list[Cell] = [
        (difference.kind, _STYLES[difference.kind]),
        difference.name,
        (" -> ".join(dict.fromkeys(sides)), "cyan"),
    ]
    if difference.elements is not None and isinstance(difference.old, ArrayInfo):
        amount = f"{difference.elements:,} of {math.prod(difference.old.shape):,} differ"
        if difference.elements and difference.largest is not None:
            amount += f", by up to {difference.largest:.4g}"
        line.append(amount)
    return line


def _text(leaf: Leaf) -> str:
    if isinstance(leaf, Value):
        return output.brief(leaf.value, 30)
    return f"{leaf} ({leaf.prng} keys)" if leaf.prng else str(leaf)
