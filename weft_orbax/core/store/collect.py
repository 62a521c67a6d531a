"""Collection: freeing the packs that no checkpoint needs. `lease` is the writer's side."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from weft_orbax.core import envelope, names, workers
from weft_orbax.core.store import hints, lease
from weft_orbax.core.store.layout import (
    GRACE,
    Marker,
    Needs,
    Record,
    Stamp,
    StoreFolders,
    pack_file,
    stems,
)
from weft_orbax.core.store.scan import Scan, scan
from weft_orbax.errors import CorruptError, WeftError
from weft_orbax.storage import Folder

_log = logging.getLogger("weft_orbax")
_TALLY = "collected"
_QUICK = 0.1
"""Seconds. A search that takes longer is followed by a rest twenty times as long."""


@dataclasses.dataclass(frozen=True)
class Collected:
    """What a collection freed, or in a dry run would free."""

    packs: int
    freed_bytes: int
    waiting: int
    """Saves whose checkpoint wasn't found. Their packs are kept until the grace period is over."""
    scan_error: str | None = None
    """Why the store couldn't be searched in full. No checkpoint then counts as deleted."""


class Tally(msgspec.Struct, frozen=True):
    """How the last collection went, which sets when the next is due."""

    records: int = 0
    live: int = 0
    ended: float = 0.0
    seconds: float = 0.0


class _Reference(NamedTuple):
    save: str
    needs: Needs


class _Absence(NamedTuple):
    """A record whose checkpoint a scan didn't find."""

    files: int
    """How many files its save has. While that changes, it is being written or moved."""
    seconds: float | None
    """How long it has been so. None if no earlier scan saw the same."""


def collect(
    store: StoreFolders, grace: float = GRACE, dry_run: bool = False, removed: Collection[str] = ()
) -> Collected:
    """Retires the records of deleted checkpoints, and deletes the packs that no record needs.

    The saves in `removed` were deleted on purpose, and get no grace.
    """
    started = time.monotonic()
    files = store.refs.list().files
    references = _references(store, files)
    packs = stems(store.packs.list().files, "pack")
    now = time.time() if dry_run else _storage_time(store)

    def search() -> tuple[Scan, dict[str, _Absence], set[str]]:
        found = scan(store)
        absent = _absences(store, references, packs, found, now)
        overdue = set()
        for writer, absence in absent.items():
            save = references[writer].save
            # Hurrying either side of an overwrite could cost the checkpoint that it replaces.
            wait = max(grace, GRACE) if save in found.displaced else 0 if save in removed else grace
            if (absence.seconds or 0) >= wait:
                overdue.add(writer)
        return found, absent, overdue

    found, absent, overdue = search()
    # Only searching is overhead. Deleting would take as long later.
    seconds = time.monotonic() - started
    if overdue and not dry_run:
        # A save that commits from now on sees the marker, and fails. One that came to commit
        # before has its root up or its stamp down, and the second search spares it.
        with _marked(store, overdue):
            found, absent, still_overdue = search()
            overdue = _retire(store, overdue & still_overdue, references, found)
    retired = [references.pop(writer) for writer in overdue]

    garbage = _unneeded(store, packs, references)
    if garbage and not dry_run:
        # Once the marker is up, no writer takes these packs. Those that took one before have
        # published their need, and the second reading finds it.
        with _marked(store, garbage):
            garbage = _unneeded(store, garbage, _references(store, lease.fresh_listing(store)))
            workers.request_each(store.packs, store.packs.delete, map(pack_file, garbage))
            store.packs.sync()

    # The bookkeeping comes after the freeing, since on a full disk it needs the room.
    waiting = {writer: absence for writer, absence in absent.items() if writer in references}
    if not dry_run:
        if not found.error:
            _stamp(store, waiting, stems(files, "missing"), now + seconds)
        _tidy(store, files, references, found, now - max(grace, GRACE))
        tally = Tally(len(references), len(references) - len(waiting), time.time(), seconds)
        envelope.store(store.home, _TALLY, tally, durable=False)

    sizes = {pack: size for reference in retired for pack, size in reference.needs.packs.items()}
    freed = sum(size or sizes.get(pack, 0) for pack, size in garbage.items())
    return Collected(len(garbage), freed, len({references[w].save for w in waiting}), found.error)


def collect_if_due(store: StoreFolders, records: int | None = None) -> None:
    """Collects often enough that garbage stays a small share of the store, and of saving's time.

    `records` is how many the store has now; None, at the end of a run, skips that test.
    """
    problem: object = None
    try:
        last = Tally()
        with contextlib.suppress(CorruptError, PermissionError):
            last = envelope.load(store.home, _TALLY, Tally) or last
        enough = max(last.live // 8, 8 if store.home.remote else 1)
        grown = records is None or abs(records - last.records) >= enough
        if grown and (last.seconds < _QUICK or abs(time.time() - last.ended) > 20 * last.seconds):
            problem = collect(store).scan_error
    except (OSError, WeftError) as error:
        problem = error
    if problem:
        _log.warning(
            "%s: collection didn't finish; checkpoints are unharmed: %s", store.root.path, problem
        )


def _references(store: StoreFolders, files: Sequence[str]) -> dict[str, _Reference]:
    """The records, by writer. One that can't be read stops the collection: it may need anything."""

    def read(writer: str) -> _Reference | None:
        record = envelope.load(store.refs, f"{writer}.record", Record)
        needs = envelope.load(store.refs, f"{writer}.needs", Needs)
        return _Reference(record.save, needs or Needs()) if record else None

    writers = stems(files, "record")
    return {
        w: found
        for w, found in zip(writers, workers.request_each(store.refs, read, writers))
        if found
    }


def _storage_time(store: StoreFolders) -> float:
    """The time on the clock that stamps files, since hosts' clocks may disagree."""
    if store.refs.remote:
        return time.time()
    with lease.probe(store) as name:
        stat = store.refs.stat(name)
    return (stat and stat.modified) or time.time()


def _absences(
    store: StoreFolders,
    references: dict[str, _Reference],
    packs: Sequence[str],
    found: Scan,
    now: float,
) -> dict[str, _Absence]:
    files = collections.Counter({save: len(left) for save, left in found.leftovers.items()})
    files.update(references[w].save for w in map(names.writer_of, packs) if w in references)

    def absence(writer: str) -> _Absence:
        count, stamp = files[references[writer].save], None
        # A power cut may have emptied it, or another user may keep it private.
        with contextlib.suppress(CorruptError, PermissionError):
            stamp = envelope.load(store.refs, f"{writer}.missing", Stamp)
        return _Absence(count, max(now - stamp.time, 0) if stamp and stamp.files == count else None)

    writers = [w for w, r in references.items() if r.save not in found.rooted and not found.error]
    return dict(zip(writers, workers.request_each(store.refs, absence, writers)))


@contextlib.contextmanager
def _marked(store: StoreFolders, condemned: Iterable[str]) -> Iterator[None]:
    name = f"{names.new_id()}.marker"
    envelope.store(store.refs, name, Marker(sorted(condemned)))
    yield
    # After a failure the marker stays, since a delete that timed out may yet take effect.
    store.refs.delete(name)


def _retire(
    store: StoreFolders, writers: set[str], references: dict[str, _Reference], found: Scan
) -> set[str]:
    """Removes the writers' records, and before them what their saves left. Gives those removed."""
    barred = set()
    for save in {references[writer].save for writer in writers}:
        leftovers = found.leftovers.get(save, [])
        try:
            workers.request_each(store.root, lambda left: left[0].delete(left[1]), leftovers)
            for folder in {folder for folder, _ in leftovers}:
                with contextlib.suppress(FileNotFoundError):
                    folder.sync()
        except PermissionError:
            barred.add(save)  # Its record stays, so that a collection by its owner finds them.
    writers = {writer for writer in writers if references[writer].save not in barred}
    heirs = {hook: w for w, r in references.items() if w not in writers for hook in r.needs.hooks}
    hints.point(
        store, {hook: heirs.get(hook) for w in writers for hook in references[w].needs.hooks}
    )
    workers.request_each(store.refs, lambda writer: lease.erase(store, writer), writers)
    store.refs.sync()
    return writers


def _unneeded(
    store: StoreFolders, packs: Collection[str], references: dict[str, _Reference]
) -> dict[str, int | None]:
    """Those of `packs` that no record needs and no checkpoint links to, with their sizes."""
    needed = {pack for reference in references.values() for pack in reference.needs.packs}
    writing = {writer for writer, reference in references.items() if reference.needs.writing}
    loose = [p for p in packs if p not in needed and names.writer_of(p) not in writing]
    stats = workers.request_each(store.packs, store.packs.stat, map(pack_file, loose))
    return {pack: stat.size for pack, stat in zip(loose, stats) if stat and stat.links == 1}


def _stamp(
    store: StoreFolders, waiting: dict[str, _Absence], stamped: Sequence[str], now: float
) -> None:
    """Starts the grace period of those newly missed, and ends it for those found again."""

    def start(writer: str) -> None:
        stamp = Stamp(now, waiting[writer].files)
        envelope.store(store.refs, f"{writer}.missing", stamp, durable=False)

    ended = [f"{writer}.missing" for writer in stamped if writer not in waiting]
    workers.request_each(store.refs, store.refs.delete, ended)
    workers.request_each(store.refs, start, [w for w in waiting if waiting[w].seconds is None])


def _tidy(
    store: StoreFolders,
    files: Sequence[str],
    references: dict[str, _Reference],
    found: Scan,
    long_ago: float,
) -> None:
    """Removes the small files that killed processes left."""

    def old(folder: Folder, name: str) -> bool:
        stat = folder.stat(name)
        return stat is not None and (stat.modified is None or stat.modified < long_ago)

    for run, marker in lease.markers(store, files).items():
        # Its collection may only be paused, so a marker stays while anything that it names does,
        # and for long enough that no checkpoint is still about to link such a pack back.
        if old(store.refs, f"{run}.marker") and not any(
            store.packs.stat(pack_file(name)) or store.refs.stat(f"{name}.record")
            for name in marker.condemned
        ):
            store.refs.delete(f"{run}.marker")
    strays, index = list(found.drafts), []
    # A bucket has no temporary files, and doesn't tell a hint's age.
    if not store.home.remote:
        index = store.index.list().files
        listings = {store.home: store.home.list().files, store.refs: files, store.index: index}
        strays += [(f, name) for f in listings for name in listings[f] if name.endswith(".tmp")]
        hooks = {hook for reference in references.values() for hook in reference.needs.hooks}
        strays += [(store.index, f"{hook}.hint") for hook in {*stems(index, "hint")} - hooks]
    for folder, name in strays:
        with contextlib.suppress(PermissionError):
            if old(folder, name):
                folder.delete(name)
    for writer in {*stems(files, "needs"), *stems(index, "tiles")} - {*stems(files, "record")}:
        if not store.refs.stat(f"{writer}.record"):
            lease.erase(store, writer)
