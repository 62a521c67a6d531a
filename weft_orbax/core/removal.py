"""Removing a checkpoint, or a step with all its items, and nothing else."""

from typing import NamedTuple

from weft_orbax.core import names, steps, workers
from weft_orbax.errors import NotFoundError, UnsupportedError
from weft_orbax.storage import Folder

# Orbax's own item, which means nothing without the others.
_METRICS = "metrics"


class _Contents(NamedTuple):
    folder: Folder
    own: list[str]
    strays: list[str]


def remove(folder: Folder) -> set[str]:
    """Removes the checkpoint or step. Gives the ids of the saves that it held."""
    if folder.stat(names.ROOT) and (step := _step_of_only_item(folder)):
        folder = step
    items = steps.items(folder)
    contents = [_sort(folder)] if items is None else _sort_step(folder, items)
    saves = {save for _, own, _ in contents for save in map(names.save_of, own) if save}
    if not saves and not any(names.ROOT in own for _, own, _ in contents):
        raise NotFoundError(f"{folder.path}: no checkpoint here, nor a step that holds one")
    strays = [f"{inner.path}/{name}" for inner, _, others in contents for name in others]
    if strays and items is not None:
        raise UnsupportedError(
            f"{strays[0]}: not part of the checkpoint, and if it stayed, Orbax would find a "
            "broken step; move or delete it first"
        )

    # First what makes it count as a checkpoint, and durably, so that none is seen half removed.
    for inner, own, _ in contents:
        if vital := [name for name in (*steps.SIGNS, names.ROOT) if name in own]:
            workers.request_each(inner, inner.delete, vital)
            inner.sync()
    for inner, own, _ in reversed(contents):
        workers.request_each(inner, inner.delete, own)
        inner.sync()
        inner.prune()
    return saves


def _step_of_only_item(item: Folder) -> Folder | None:
    step = item.parent()
    listed = step and steps.items(step)
    if not step or not listed:
        return None
    present = {*listed} & {*step.list().folders} - {_METRICS}
    return step if [step.child(name) for name in present] == [item] else None


def _is_ours(file: str) -> bool:
    return file == names.ROOT or names.save_of(file) is not None


def _sort(folder: Folder) -> _Contents:
    files = folder.list().files
    own = [file for file in files if _is_ours(file) or file in steps.SIDE_FILES]
    return _Contents(folder, own, sorted({*files} - {*own}))


def _sort_step(step: Folder, items: list[str]) -> list[_Contents]:
    """The step's folders, each before those inside it."""
    contents = [_sort(step)]
    for name in step.list().folders:
        if name not in items:
            contents[0].strays.append(name)
            continue
        tree = sorted(step.child(name).walk(), key=lambda entry: entry[0].path)
        if any(_is_ours(file) for _, files in tree for file in files):
            contents += [_sort(folder) for folder, _ in tree]
        else:
            # Another handler's item. Only that handler knows its files.
            contents += [_Contents(folder, list(files), []) for folder, files in tree]
    return contents
