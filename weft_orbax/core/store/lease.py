"""The writer's side of the collection protocol. `collect` is the other side.

Each side announces before it looks. A writer publishes its record and then looks for markers; a
collection publishes its marker and then reads the records. So at least one sees the other.
"""

import contextlib
import time
from collections.abc import Mapping, Sequence

from weft_orbax.core import envelope, workers
from weft_orbax.core.store import hints
from weft_orbax.core.store.layout import (
    Marker,
    Needs,
    Record,
    StoreFolders,
    Tiles,
    pack_file,
    stems,
)
from weft_orbax.errors import AbortedError, StorageError
from weft_orbax.storage import Stat

_LISTING_PATIENCE = 120.0


class Lease:
    """One writer's record, which it publishes before its first pack."""

    def __init__(self, store: StoreFolders, save: str, writer: str) -> None:
        self.store = store
        self.writer = writer
        self.record = f"{writer}.record"
        self._claimed: dict[str, int] = {}
        envelope.store(store.refs, self.record, Record(save))

    def claim(self, packs: Mapping[str, int]) -> dict[str, Stat]:
        """Takes the store's `packs`. Gives those that are safe from collection from now on."""
        self._claimed |= packs
        envelope.store(self.store.refs, f"{self.writer}.needs", Needs(True, self._claimed))
        # Markers before existence: a collection removes its marker last, so a pack that it
        # deletes is caught by one check or the other.
        doomed = condemned(self.store, fresh_listing(self.store, self.writer))
        folder = self.store.packs
        stats = workers.request_each(folder, lambda pack: folder.stat(pack_file(pack)), packs)
        return {pack: stat for pack, stat in zip(packs, stats) if stat and pack not in doomed}

    def close(self, packs: dict[str, int], tiles: Tiles, hooks: list[str]) -> None:
        """Narrows the record to `packs`, and offers the part's tiles to other writers."""
        envelope.store(self.store.index, f"{self.writer}.tiles", tiles, durable=False)
        envelope.store(self.store.refs, f"{self.writer}.needs", Needs(False, packs, hooks))
        hints.point(self.store, dict.fromkeys(hooks, self.writer))


def release(store: StoreFolders, writer: str) -> None:
    """Removes a writer's record. It goes last, so that a collection can finish the job."""
    store.index.delete(f"{writer}.tiles")
    for suffix in ("needs", "missing", "record"):
        store.refs.delete(f"{writer}.{suffix}")


def fresh_listing(store: StoreFolders, token: str) -> list[str]:
    """A listing of `refs/` that is no older than this call.

    A network mount may serve an old one, so the listing counts once it shows a file made just now.
    """
    if store.refs.remote:
        return store.refs.list().files
    probe = f"{token}.{time.monotonic_ns():x}.tmp"
    store.refs.replace(probe, b"", durable=False)
    try:
        deadline, pause = time.monotonic() + _LISTING_PATIENCE, 0.001
        while probe not in (files := store.refs.list().files):
            if time.monotonic() > deadline:
                raise StorageError(f"{store.refs.path}: listings don't show new files")
            time.sleep(pause := min(2 * pause, 1.0))
        return files
    finally:
        store.refs.delete(probe)


def markers(store: StoreFolders, files: Sequence[str]) -> dict[str, Marker]:
    found = {
        name: envelope.load(store.refs, f"{name}.marker", Marker) for name in stems(files, "marker")
    }
    return {name: marker for name, marker in found.items() if marker}


def condemned(store: StoreFolders, files: Sequence[str]) -> set[str]:
    return {name for marker in markers(store, files).values() for name in marker.condemned}


def confirm(store: StoreFolders, writers: Sequence[str]) -> list[str]:
    """Raises unless every writer's record stands, and will. Gives the listing of `refs/`."""
    files = fresh_listing(store, writers[0])
    doomed = condemned(store, files)
    # A record may have gone since the listing, along with the marker that would have told us.
    stats = workers.request_each(store.refs, lambda w: store.refs.stat(f"{w}.record"), writers)
    if not all(stats) or not doomed.isdisjoint(writers):
        raise AbortedError(
            f"{store.root.path}: a collection took this save for a dead one, because it ran for "
            "longer than the grace period; save again"
        )
    # Scans that ran during the save found no root. They mustn't count against the checkpoint.
    for writer in set(stems(files, "missing")).intersection(writers):
        with contextlib.suppress(OSError):
            store.refs.delete(f"{writer}.missing")
    return files
