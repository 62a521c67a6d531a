"""Searching a store for the checkpoints that its records stand for."""

import dataclasses
from collections.abc import Sequence

from weft_orbax.core import envelope, names
from weft_orbax.core.manifest import Root
from weft_orbax.core.store.layout import StoreFolders
from weft_orbax.errors import WeftError
from weft_orbax.storage import Folder


@dataclasses.dataclass
class Scan:
    rooted: set[str] = dataclasses.field(default_factory=set)
    """The saves that are checkpoints."""
    leftovers: dict[str, list[tuple[Folder, str]]] = dataclasses.field(default_factory=dict)
    """By save, the files that no root names."""
    displaced: set[str] = dataclasses.field(default_factory=set)
    """The saves with files beside another's root, as both have during an overwrite."""
    drafts: list[tuple[Folder, str]] = dataclasses.field(default_factory=list)
    """Roots that were still being written."""
    error: str | None = None
    """If set, a save may be a checkpoint without being in `rooted`."""


def scan(store: StoreFolders) -> Scan:
    found = Scan()
    try:
        for folder, files in store.root.walk():
            if store.holds(folder):
                _visit(folder, files, found)
    except OSError as error:
        found.error = str(error)
    return found


def _visit(folder: Folder, files: Sequence[str], found: Scan) -> None:
    saves: dict[str, list[tuple[Folder, str]]] = {}
    for file in files:
        if save := names.save_of(file):
            is_draft = file.startswith(names.ROOT)
            (found.drafts if is_draft else saves.setdefault(save, [])).append((folder, file))
    if names.ROOT in files:
        # File names nearly always tell whose root it is, and save reading it.
        rooted = {*saves} if len(saves) == 1 else _named_by_root(folder) or {*saves}
        found.rooted |= rooted
        saves = {save: own for save, own in saves.items() if save not in rooted}
        found.displaced |= saves.keys()
    for save, own in saves.items():
        found.leftovers.setdefault(save, []).extend(own)


def _named_by_root(folder: Folder) -> set[str]:
    """Empty if the root has moved away, is damaged, or is in a newer format."""
    try:
        root = envelope.load(folder, names.ROOT, Root)
    except WeftError:
        return set()
    return {root.save} if root else set()
