"""verify: one checkpoint, or all of them under a directory."""

import dataclasses
from typing import Annotated, Literal

import typer

from weft_orbax.cli import output, places
from weft_orbax.cli.output import Json, counted
from weft_orbax.convert.formats import open_any
from weft_orbax.core import marker, names, steps
from weft_orbax.core.options import Options
from weft_orbax.core.read import Reader
from weft_orbax.core.stats import Meter
from weft_orbax.errors import CorruptError, storage_errors
from weft_orbax.sources import natural
from weft_orbax.storage import Folder, open_folder

_STYLES = {"whole": "green", "damaged": "bold red", "unfinished": "yellow"}


@dataclasses.dataclass(frozen=True)
class _Verdict:
    path: str
    status: Literal["whole", "damaged", "unfinished"]
    error: str | None = None
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)
    """The cause, by array."""


def verify(
    path: Annotated[str, typer.Argument(help="A checkpoint, a step, a run or a whole store.")],
    structure: Annotated[
        bool,
        typer.Option("--structure", help="Check manifests and file sizes, and read no array data."),
    ] = False,
    allow_pickle: places.AllowPickle = False,
    json: Json = False,
) -> None:
    """Check every tile. Names each damaged array, and the newest step that is whole."""
    root = open_folder(path)
    with storage_errors(f"listing {root.path}"):
        found = _search(root)
    verdicts = []
    for place in sorted(found, key=natural) or [path]:
        name = places.relative(place, root.path) if found and place != root.path else path
        verdicts.append(found.get(place) or _check(place, name, not structure, allow_pickle))
        if not json:
            _print(verdicts[-1], name)
    newest = _newest_whole(verdicts) if found.keys() - {root.path} else {}
    statuses = [verdict.status for verdict in verdicts]
    fine = "damaged" not in statuses and "whole" in statuses
    if json:
        documents = [dataclasses.asdict(verdict) for verdict in verdicts]
        output.emit({"ok": fine, "checkpoints": documents, "newest_whole": newest})
    else:
        if len(verdicts) > 1:
            output.say(f"{statuses.count('whole')} of {counted(len(verdicts), 'checkpoint')} whole")
        for run, step in newest.items():
            output.say(f"Newest whole step: {step}" if step else f"No whole step in {run}", "bold")
        if structure:
            output.note("Only the structure was checked.")
    if not fine:
        raise typer.Exit(output.FAULT)


def _search(root: Folder) -> dict[str, _Verdict | None]:
    """Each checkpoint, with its verdict already if it has no root. A listing would miss those."""
    found: dict[str, _Verdict | None] = {}
    for folder, files in root.walk():
        if steps.DRAFT_SUFFIX in folder.path.removeprefix(root.path):
            continue
        if names.ROOT in files:
            found[folder.path] = None
        elif any(map(names.save_of, files)):
            marked = not {marker.NAME, steps.STEP_FILE}.isdisjoint(files)
            committed = marked or places.step_of(folder.path) != folder.path
            status: Literal["damaged", "unfinished"] = "damaged" if committed else "unfinished"
            found[folder.path] = _Verdict(folder.path, status, f"{names.ROOT} is missing")
    return found


def _check(path: str, name: str, data: bool, allow_pickle: bool) -> _Verdict:
    try:
        with output.progress(f"Verifying {name}") as report:
            source = open_any(path, Options(), allow_pickle)
            faults = source.verify(Meter(report), data)
        if not isinstance(source, Reader):
            output.note("Other formats may have no checksums, so a changed value can go unnoticed.")
    except CorruptError as error:
        return _Verdict(path, "damaged", str(error))
    damaged = {leaf.name: faults[leaf] for leaf in source.leaves if leaf in faults}
    return _Verdict(source.path, "damaged" if faults else "whole", damaged=damaged)


def _print(verdict: _Verdict, name: str) -> None:
    output.table([[(f"{verdict.status:10}", _STYLES[verdict.status]), name]])
    for line in verdict.error.split("\n") if verdict.error else []:
        output.say(f"  {line}")
    for array, cause in verdict.damaged.items():
        output.say(f"  {array}: {cause}")


def _newest_whole(verdicts: list[_Verdict]) -> dict[str, str | None]:
    """For each run, the last step of which every item is whole."""
    whole: dict[str, bool] = {}
    for verdict in verdicts:
        step = places.step_of(verdict.path)
        whole[step] = whole.get(step, True) and verdict.status == "whole"
    return {
        f"{above}/{prefix}*": next((step for step in reversed(run) if whole[step]), None)
        for (above, prefix), run in places.runs(whole).items()
    }
