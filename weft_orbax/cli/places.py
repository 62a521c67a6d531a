"""What a path on the command line stands for: a checkpoint, a step with its items, or a run."""

import posixpath
import re
from collections.abc import Iterable
from typing import Annotated

import typer

from weft_orbax.cli import output
from weft_orbax.convert.formats import open_any
from weft_orbax.core import steps
from weft_orbax.core.options import Options
from weft_orbax.core.source import Source
from weft_orbax.errors import NotFoundError, UnsupportedError
from weft_orbax.storage import open_folder
from weft_orbax.store import Store

AllowPickle = Annotated[
    bool,
    typer.Option(
        "--allow-pickle", help="Trust a stock DCP checkpoint whose pickles name other classes."
    ),
]


def relative(path: str, root: str) -> str:
    return path.removeprefix(root).lstrip("/") or "."


def step_of(checkpoint: str) -> str:
    """The Orbax step that the checkpoint is an item of, or else the checkpoint itself."""
    folder = open_folder(checkpoint)
    parent = folder.parent()
    return parent.path if parent and parent.stat(steps.STEP_FILE) else folder.path


def runs(step_paths: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    """Numbered steps by their directory and prefix, each run's newest last."""
    numbered: dict[tuple[str, str], dict[str, int]] = {}
    for path in step_paths:
        above, name = posixpath.split(path)
        if match := re.fullmatch(r"(.*?)([0-9]+)", name):
            numbered.setdefault((above, match[1]), {})[path] = int(match[2])
    return {run: sorted(found, key=found.__getitem__) for run, found in numbered.items()}


def inside(path: str) -> list[str]:
    """The items of the step at `path`, or of the run's newest step."""
    store = Store(path)
    grouped: dict[str, list[str]] = {}
    for checkpoint in store.checkpoints():
        grouped.setdefault(step_of(checkpoint), []).append(checkpoint)
    if len(grouped) < 2:
        return next(iter(grouped.values()), [])
    run = next((run for run in runs(grouped).values() if len(run) == len(grouped)), None)
    if run is None:
        raise UnsupportedError(
            f"{store.path}: holds {len(grouped)} checkpoints that aren't the steps of one run; "
            f"name one, such as {next(reversed(grouped))}, or list them with `weft-orbax ls`"
        )
    output.note(f"Using the newest step, {run[-1]}")
    return grouped[run[-1]]


def open_items(path: str, allow_pickle: bool) -> dict[str, Source]:
    """The checkpoint at `path` in any format, or else those `inside` it, by name."""
    try:
        return {"": open_any(path, Options(), allow_pickle)}
    except NotFoundError:
        if not open_folder(path).list().folders or not (found := inside(path)):
            raise
    return {posixpath.basename(item): open_any(item, Options()) for item in found}


def open_item(path: str, allow_pickle: bool) -> Source:
    source, *others = open_items(path, allow_pickle).values()
    if others:
        choices = " or ".join(item.path for item in (source, *others))
        raise UnsupportedError(f"{path}: the step has several items; name {choices}")
    return source
