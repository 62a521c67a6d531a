"""Collection: freeing the packs that no checkpoint needs. `lease` is the writer's side."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from weft_orbax.core import envelope, names, workers
from weft_orbax.core.store import hints, lease
from weft_orbax.core.store.layout import (
    GRACE,
    Marker,
    Needs,
    Record,
    StoreFolders,
    pack_file,
    stems,
)
from weft_orbax.errors import CorruptError, WeftError
from weft_orbax.storage import Folder

_log = logging.getLogger("weft_orbax")
_TALLY = "collected"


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


class Stamp(msgspec.Struct, frozen=True):
    """`refs/<writer>.missing`: when a scan first missed the record's checkpoint."""

    time: float


class _Reference(NamedTuple):
    save: str
    needs: Needs


def collect(
    store: StoreFolders, grace: float = GRACE, dry_run: bool = False, removed: Collection[str] = ()
) -> Collected:
    """Retires the records of deleted checkpoints, and deletes the packs that no record needs.

    The saves in `removed` were deleted on purpose, and get no grace.
    """
    started, run = time.monotonic(), names.new_id()
    files = store.refs.list().files
    references = _references(store, files)
    now = time.time() if dry_run else _storage_time(store, run)
    missed = set(stems(files, "missing"))
    overdue = {
        writer
        for writer, reference in references.items()
        if reference.save in removed or (writer in missed and _age(store, writer, now) >= grace)
    }

    # The marker precedes the scan, so a save that commits too late to be found sees it, and fails.
    with _marked(store, run, [] if dry_run else overdue):
        rooted, leftovers, scan_error = _scan(store)
        absent = {w for w, r in references.items() if r.save not in rooted and not scan_error}
        retired = {writer: references.pop(writer) for writer in absent & overdue}
        if not dry_run:
            _retire(store, retired, references, leftovers)
    if not dry_run:
        for writer in absent - overdue - missed:
            envelope.store(store.refs, f"{writer}.missing", Stamp(now), durable=False)
        for writer in missed - absent if not scan_error else []:
            store.refs.delete(f"{writer}.missing")

    garbage = _unneeded(store, stems(store.packs.list().files, "pack"), references)
    if garbage and not dry_run:
        # Once the marker is up, no writer takes these packs. Those that took one before have
        # published their need, and the second reading finds it.
        run = names.new_id()
        with _marked(store, run, garbage):
            garbage = _unneeded(store, garbage, _references(store, lease.fresh_listing(store, run)))
            workers.request_each(store.packs, store.packs.delete, map(pack_file, garbage))
            store.packs.sync()
    if not dry_run:
        _tidy(store, files, now, max(grace, GRACE))
        records = len(references)
        tally = Tally(
            records, records - len(absent - overdue), time.time(), time.monotonic() - started
        )
        envelope.store(store.home, _TALLY, tally, durable=False)

    sizes = {pack: size for r in retired.values() for pack, size in r.needs.packs.items()}
    freed = sum(size or sizes.get(pack, 0) for pack, size in garbage.items())
    waiting = {references[writer].save for writer in absent - overdue}
    return Collected(len(garbage), freed, len(waiting), scan_error)


def collect_if_due(store: StoreFolders, records: int | None = None) -> None:
    """Collects often enough that garbage stays a small share of the store, and of saving's time.

    `records` is how many the store has now; None, at the end of a run, skips that test.
    """
    try:
        last = Tally()
        with contextlib.suppress(CorruptError):
            last = envelope.load(store.home, _TALLY, Tally) or last
        enough = max(last.live // 8, 8 if store.home.remote else 1)
        grown = records is None or abs(records - last.records) >= enough
        if grown and (last.seconds < 0.1 or abs(time.time() - last.ended) > 20 * last.seconds):
            collect(store)
    except (OSError, WeftError) as error:
        _log.warning("%s: collection failed; checkpoints are unharmed: %s", store.root.path, error)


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


def _storage_time(store: StoreFolders, run: str) -> float:
    """The time on the clock that stamps files, since hosts' clocks may disagree."""
    if store.refs.remote:
        return time.time()
    store.refs.replace(f"{run}.tmp", b"", durable=False)
    stat = store.refs.stat(f"{run}.tmp")
    store.refs.delete(f"{run}.tmp")
    return (stat and stat.modified) or time.time()


def _age(store: StoreFolders, writer: str, now: float) -> float:
    """How long the writer's checkpoint has been missing; negative if it no longer is."""
    name = f"{writer}.missing"
    if (stat := store.refs.stat(name)) and stat.modified:
        return max(now - stat.modified, 0)
    stamp = envelope.load(store.refs, name, Stamp)
    return max(now - stamp.time, 0) if stamp else -1


@contextlib.contextmanager
def _marked(store: StoreFolders, run: str, condemned: Collection[str]) -> Iterator[None]:
    if not condemned:
        yield
        return
    envelope.store(store.refs, f"{run}.marker", Marker(sorted(condemned)))
    yield
    # After a failure the marker stays, since a delete that timed out may yet take effect.
    store.refs.delete(f"{run}.marker")


def _scan(store: StoreFolders) -> tuple[set[str], dict[str, list[tuple[Folder, str]]], str | None]:
    """The saves whose files lie beside a root, the files of the others, and any error."""
    rooted: set[str] = set()
    leftovers: dict[str, list[tuple[Folder, str]]] = {}
    try:
        for folder, files in store.root.walk():
            saves = {file: save for file in files if (save := names.save_of(file))}
            if names.ROOT in files:
                rooted.update(saves.values())
            elif store.holds(folder):
                for file, save in saves.items():
                    leftovers.setdefault(save, []).append((folder, file))
    except OSError as error:
        return rooted, leftovers, str(error)
    return rooted, leftovers, None


def _retire(
    store: StoreFolders,
    retired: dict[str, _Reference],
    living: dict[str, _Reference],
    leftovers: dict[str, list[tuple[Folder, str]]],
) -> None:
    heirs = {hook: writer for writer, r in living.items() for hook in r.needs.hooks}
    hints.point(store, {hook: heirs.get(hook) for r in retired.values() for hook in r.needs.hooks})
    for save in {reference.save for reference in retired.values()}:
        for folder, file in leftovers.get(save, []):
            with contextlib.suppress(PermissionError):
                folder.delete(file)
    workers.request_each(store.refs, lambda writer: lease.release(store, writer), retired)
    if retired:
        store.refs.sync()


def _unneeded(
    store: StoreFolders, packs: Collection[str], references: dict[str, _Reference]
) -> dict[str, int | None]:
    """Those of `packs` that no record needs and no checkpoint links to, with their sizes."""
    needed = {pack for reference in references.values() for pack in reference.needs.packs}
    writing = {writer for writer, reference in references.items() if reference.needs.writing}
    loose = [p for p in packs if p not in needed and names.writer_of(p) not in writing]
    stats = workers.request_each(store.packs, store.packs.stat, map(pack_file, loose))
    return {pack: stat.size for pack, stat in zip(loose, stats) if stat and stat.links == 1}


def _tidy(store: StoreFolders, files: Sequence[str], now: float, grace: float) -> None:
    """Removes the small files that killed processes left."""
    for run, marker in lease.markers(store, files).items():
        # Its collection may only be paused, so a marker stays while anything that it names does.
        if not any(
            store.packs.stat(pack_file(name)) or store.refs.stat(f"{name}.record")
            for name in marker.condemned
        ):
            store.refs.delete(f"{run}.marker")
    for writer in {*stems(files, "needs"), *stems(files, "missing")} - {*stems(files, "record")}:
        if not store.refs.stat(f"{writer}.record"):
            lease.release(store, writer)
    for folder in [] if store.home.remote else [store.home, store.refs, store.index]:
        for name in folder.list().files:
            stat = folder.stat(name) if name.endswith(".tmp") else None
            if stat and stat.modified and now - stat.modified > grace:
                folder.delete(name)
