"""ls, du, cp, rm and gc."""

import dataclasses
import datetime
from typing import Annotated, Any

import typer

from weft_orbax.cli import output, places
from weft_orbax.cli.output import Cell, Json, counted, size
from weft_orbax.core import names, workers
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import Options
from weft_orbax.core.read import Reader
from weft_orbax.core.store.layout import GRACE
from weft_orbax.errors import WeftError
from weft_orbax.storage import open_folder
from weft_orbax.store import Collected, Store

Directory = Annotated[str, typer.Argument(help="A store, a run, a step or a checkpoint.")]


def ls(path: Directory = ".", json: Json = False) -> None:
    """List the checkpoints under a directory."""
    store = Store(path)
    rows = workers.request_each(open_folder(path), _summary, store.checkpoints())
    if json:
        output.emit({"path": store.path, "checkpoints": rows})
    elif not rows:
        output.note(f"No checkpoints under {store.path}")
    else:
        lines = [output.heading("checkpoint", "arrays", "size", "saved", "")]
        for row in rows:
            name = places.relative(row["path"], store.path)
            saved = (row["saved"] or "")[:16].replace("T", " ")
            if row["error"]:
                lines.append([name, "", "", saved, (row["error"], "red")])
            else:
                lines.append([name, f"{row['arrays']:,}", size(row["logical_bytes"]), saved])
        output.table(lines, right=[1, 2])
    if any(row["error"] for row in rows):
        raise typer.Exit(output.FAULT)


def _summary(path: str) -> dict[str, Any]:
    folder = open_folder(path)
    row: dict[str, Any] = dict.fromkeys(["path", "arrays", "logical_bytes", "saved", "error"])
    row["path"] = path
    if not folder.remote and (stat := folder.stat(names.ROOT)) and stat.modified:
        saved = datetime.datetime.fromtimestamp(stat.modified).astimezone()
        row["saved"] = saved.isoformat(timespec="seconds")
    try:
        arrays = [leaf for leaf in Reader(folder, Options()).leaves if isinstance(leaf, ArrayInfo)]
    except WeftError as error:
        return row | {"error": str(error)}
    return row | {"arrays": len(arrays), "logical_bytes": sum(a.nbytes for a in arrays)}


def du(path: Directory = ".", json: Json = False) -> None:
    """Show the space that checkpoints take, and what removing each would free."""
    store = Store(path)
    usage = store.usage()
    if json:
        output.emit({"path": store.path, **dataclasses.asdict(usage)})
    else:
        lines = [output.heading("checkpoint", "in memory", "stored", "rm frees", "")]
        for row in usage.checkpoints:
            sizes = [size(n) for n in (row.logical_bytes, row.stored_bytes, row.freed_bytes)]
            cells: list[Cell] = ["", "", "", (row.error, "red")] if row.error else [*sizes]
            lines.append([places.relative(row.path, store.path), *cells])
        lines.append(
            output.heading("together", size(usage.logical_bytes), size(usage.stored_bytes))
        )
        output.table(lines, right=[1, 2, 3])
        if usage.unused_bytes:
            output.say(f"The store also holds {size(usage.unused_bytes)} of unused packs: see gc.")
    if any(row.error for row in usage.checkpoints):
        raise typer.Exit(output.FAULT)


def cp(
    source: Annotated[str, typer.Argument(help="A checkpoint, a step or a run.")],
    destination: Annotated[str, typer.Argument(help="A new directory.")],
    json: Json = False,
) -> None:
    """Make a verified copy that shares nothing with the original."""
    with output.progress("Copying") as report:
        store = Store(source, progress=report)
        stats = store.copy(store.path, destination)
    if json:
        output.emit({"path": destination, **dataclasses.asdict(stats)})
    else:
        output.say(f"Copied to {destination} and verified: {size(stats.written_bytes)} written")


def rm(
    paths: Annotated[list[str], typer.Argument(help="Checkpoints, or steps with all their items.")],
    json: Json = False,
) -> None:
    """Remove checkpoints. Anything else is refused."""
    rows = []
    try:
        for path in paths:
            store = Store(path)
            collected = store.remove(store.path)
            rows.append({"path": store.path, "gc": collected and dataclasses.asdict(collected)})
            if not json:
                output.say(f"Removed {path}")
                if collected:
                    _report(collected, "Freed")
    finally:
        if json:
            output.emit({"removed": rows})


def gc(
    store: Annotated[str, typer.Argument(help="A store, or a directory inside one.")] = ".",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    grace: Annotated[
        float,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="How long a checkpoint must be missing to count as deleted. "
            "A save that stalls for this long may be aborted.",
        ),
    ] = GRACE,
    json: Json = False,
) -> None:
    """Free the packs that no checkpoint in a store needs."""
    collected = Store(store).gc(dry_run, grace)
    if json:
        output.emit({"dry_run": dry_run, **dataclasses.asdict(collected)})
    else:
        _report(collected, "Would free" if dry_run else "Freed")


def _report(collected: Collected, verb: str) -> None:
    output.say(f"{verb} {size(collected.freed_bytes)} in {counted(collected.packs, 'pack')}")
    if collected.waiting:
        output.say(
            f"Keeping the packs of {counted(collected.waiting, 'missing or unfinished save')} "
            "until the grace period is over"
        )
    if collected.scan_error:
        output.say(f"The store couldn't be searched in full: {collected.scan_error}", "yellow")
