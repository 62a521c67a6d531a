"""The writer's side of the collection protocol. `collect` is the other side.

Each side announces before it looks. A writer publishes its record and then looks for markers; a
collection publishes its marker and then reads the records. So at least one sees the other.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

from weft_orbax.core import envelope, names, workers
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
from weft_orbax.errors import AbortedError, CorruptError, StorageError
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
        doomed = condemned(self.store, fresh_listing(self.store))
        stats = workers.request_each(self.store.packs, self._look_at, packs)
        return {pack: stat for pack, stat in zip(packs, stats) if stat and pack not in doomed}

    def _look_at(self, pack: str) -> Stat | None:
        # A read, because a network mount answers a stat from its cache.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return self.store.packs.read_range(pack_file(pack), 0, memoryview(bytearray(1)))[1]
        return None

    def close(self, packs: dict[str, int], tiles: Tiles, hooks: list[str]) -> None:
        """Narrows the record to `packs`, and only then offers the part's tiles to other writers."""
        envelope.store(self.store.refs, f"{self.writer}.needs", Needs(False, packs, hooks))
        envelope.store(self.store.index, f"{self.writer}.tiles", tiles, durable=False)
        hints.point(self.store, dict.fromkeys(hooks, self.writer))


def release(store: StoreFolders, writer: str) -> None:
    """Undoes the work of a writer that failed, at once, since the disk may be full.

    If it has offered its tiles, others may have taken its packs, and all is left to collection.
    """
    with contextlib.suppress(CorruptError):
        needs = envelope.load(store.refs, f"{writer}.needs", Needs) or Needs()
        # `erase` takes the record first, so while that stands, no needs means none yet.
        if needs.writing and store.refs.stat(f"{writer}.record"):
            packs = stems(store.packs.list().files, "pack")
            own = [pack_file(pack) for pack in packs if names.writer_of(pack) == writer]
            workers.request_each(store.packs, store.packs.delete, own)
            erase(store, writer)


def erase(store: StoreFolders, writer: str) -> None:
    """Removes a writer's record and all that goes with it."""
    store.index.delete(f"{writer}.tiles")
    for suffix in ("record", "needs", "missing"):
        store.refs.delete(f"{writer}.{suffix}")


@contextlib.contextmanager
def probe(store: StoreFolders) -> Iterator[str]:
    """The name of an empty file in `refs/` that was made just now."""
    name = f"{names.new_id()}.tmp"
    try:
        store.refs.create(name).close()
        yield name
    finally:
        store.refs.delete(name)


def fresh_listing(store: StoreFolders) -> list[str]:
    """A listing of `refs/` that is no older than this call.

    A network mount may serve an old one, so the listing counts once it shows a file made just now.
    """
    if store.refs.remote:
        return store.refs.list().files
    made = set()
    deadline, pause = time.monotonic() + _LISTING_PATIENCE, 0.001
    with contextlib.ExitStack() as probes:
        while time.monotonic() < deadline:
            # One for each try, in case we were paused until a collection tidied the last away.
            made.add(probes.enter_context(probe(store)))
            if made.intersection(files := store.refs.list().files):
                return files
            time.sleep(pause := min(2 * pause, 1.0))
    raise StorageError(f"{store.refs.path}: listings don't show new files")


def markers(store: StoreFolders, files: Sequence[str]) -> dict[str, Marker]:
    found = {
        name: envelope.load(store.refs, f"{name}.marker", Marker) for name in stems(files, "marker")
    }
    return {name: marker for name, marker in found.items() if marker}


def condemned(store: StoreFolders, files: Sequence[str]) -> set[str]:
    return {name for marker in markers(store, files).values() for name in marker.condemned}


def confirm(store: StoreFolders, writers: Sequence[str]) -> list[str]:
    """Raises unless every writer's record stands, and will. Gives the listing of `refs/`."""
    files = fresh_listing(store)
    # Scans that ran during the save found no root. With their stamps gone before we look for
    # markers, any later collection must wait out a whole new grace period.
    if stamps := {f"{writer}.missing" for writer in writers}.intersection(files):
        workers.request_each(store.refs, store.refs.delete, stamps)
        files = fresh_listing(store)
    doomed = condemned(store, files)
    # A record may have gone since the listing, along with the marker that would have told us.
    stats = workers.request_each(store.refs, lambda w: store.refs.stat(f"{w}.record"), writers)
    listed = {f"{writer}.record" for writer in writers}.issubset(files)
    if not listed or not all(stats) or not doomed.isdisjoint(writers):
        raise AbortedError(
            f"{store.root.path}: a collection took this save for a dead one, because it made no "
            "progress for the grace period; save again"
        )
    return files
