"""Finding the checkpoints under a folder, and accounting for the space that they take."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from weft_orbax.core import envelope, names, steps, workers
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import Options
from weft_orbax.core.read import Reader
from weft_orbax.core.store import layout
from weft_orbax.core.store.layout import StoreFolders
from weft_orbax.errors import WeftError
from weft_orbax.storage import Folder


@dataclasses.dataclass(frozen=True)
class CheckpointUsage:
    path: str
    logical_bytes: int
    """Its arrays, as they are in memory."""
    stored_bytes: int
    """Its manifest and every pack that it needs, shared or not."""
    freed_bytes: int
    """What deleting this checkpoint alone would free, once the store is collected."""
    error: str | None = None
    """Why it couldn't be read. Its sizes are then zero."""


@dataclasses.dataclass(frozen=True)
class Usage:
    logical_bytes: int
    stored_bytes: int
    """The checkpoints' files, with each shared pack counted once."""
    unused_bytes: int
    """The store's packs that no checkpoint uses: those of deleted or unfinished saves."""
    checkpoints: list[CheckpointUsage]


class _Copy(NamedTuple):
    """What tells one file that holds a pack from another, and is the same for its hard links."""

    pack: str
    size: int
    version: object
    links: int


class _Holdings(NamedTuple):
    logical: int = 0
    manifest: int = 0
    own: frozenset[_Copy] = frozenset()
    borrowed: frozenset[_Copy] = frozenset()
    """Store packs that it has no link to."""
    error: str | None = None


def find(root: Folder) -> list[Folder]:
    """The finished checkpoints at or under `root`, with step 9 before step 10."""
    found = [
        folder
        for folder, files in root.walk()
        if names.ROOT in files and steps.DRAFT_SUFFIX not in folder.path.removeprefix(root.path)
    ]
    return sorted(found, key=lambda f: re.sub(r"\d+", lambda digits: digits[0].zfill(32), f.path))


def measure(root: Folder, options: Options) -> Usage:
    store = layout.enclosing(root)
    shelved = _store_packs(store) if store else {}
    # Any checkpoint of the store may be what keeps a pack alive.
    folders = find(store.root if store else root)
    everything = workers.request_each(root, lambda f: _holdings(f, shelved, options), folders)
    holdings = {f.path: held for f, held in zip(folders, everything) if layout.under(f, root)}
    borrowers = collections.Counter(copy for held in everything for copy in held.borrowed)

    def freed(held: _Holdings) -> int:
        own = [
            copy
            for copy in held.own
            if copy.links == 1
            or (copy.links == 2 and shelved.get(copy.pack) == copy and not borrowers[copy])
        ]
        borrowed = [copy for copy in held.borrowed if copy.links == borrowers[copy] == 1]
        return held.manifest + _size(own) + _size(borrowed)

    rows = [
        CheckpointUsage(
            path, h.logical, h.manifest + _size(h.own) + _size(h.borrowed), freed(h), h.error
        )
        for path, h in holdings.items()
    ]
    # `cp -a` makes files that look alike. More names than one file has links give them away.
    names_of = collections.Counter(copy for held in holdings.values() for copy in held.own)
    files = {copy: 1 for held in holdings.values() for copy in held.borrowed}
    files |= {copy: math.ceil(count / copy.links) for copy, count in names_of.items()}
    packs = sum(copy.size * count for copy, count in files.items())
    unused = [copy for copy in shelved.values() if copy.links == 1 and not borrowers[copy]]
    return Usage(
        sum(row.logical_bytes for row in rows),
        sum(held.manifest for held in holdings.values()) + packs,
        _size(unused),
        rows,
    )


def _size(copies: Iterable[_Copy]) -> int:
    return sum(copy.size for copy in copies)


def _store_packs(store: StoreFolders) -> dict[str, _Copy]:
    """A size is 0 where the storage reports none."""
    packs = layout.stems(store.packs.list().files, "pack")
    stats = workers.request_each(store.packs, store.packs.stat, map(layout.pack_file, packs))
    return {p: _Copy(p, s.size or 0, s.version, s.links) for p, s in zip(packs, stats) if s}


def _holdings(folder: Folder, shelved: dict[str, _Copy], options: Options) -> _Holdings:
    own: set[_Copy] = set()
    borrowed: set[_Copy] = set()
    try:
        reader = Reader(folder, options)
        for pack, file in reader.packs().items():
            if file.folder != folder and pack in shelved:
                borrowed.add(shelved[pack]._replace(size=file.size))
            elif stat := file.folder.stat(file.name):
                copy = _Copy(pack, file.size, stat.version, stat.links)
                (own if file.folder == folder else borrowed).add(copy)
            else:
                return _Holdings(error=f"{file.path} is missing")
    except (OSError, WeftError) as error:
        return _Holdings(error=str(error))
    return _Holdings(
        sum(leaf.nbytes for leaf in reader.leaves if isinstance(leaf, ArrayInfo)),
        len(envelope.seal(reader.root, folder.path)) + sum(p.length for p in reader.root.parts),
        frozenset(own),
        frozenset(borrowed),
    )
