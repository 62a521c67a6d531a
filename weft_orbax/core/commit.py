"""The two ends of a save: the place that it goes to, and the root that makes it a checkpoint."""

import contextlib
import errno
from collections.abc import Sequence

import msgspec

from weft_orbax.core import envelope, manifest, names, workers
from weft_orbax.core.index import Part
from weft_orbax.core.manifest import PartEntry, Root, StoreEntry
from weft_orbax.core.options import Options
from weft_orbax.core.plan import Plan
from weft_orbax.core.stats import Meter
from weft_orbax.core.store import collect, layout, lease
from weft_orbax.core.store.layout import StoreFolders
from weft_orbax.errors import (
    AbortedError,
    ExistsError,
    UnsupportedError,
    WeftError,
    storage_errors,
)
from weft_orbax.storage import Folder, PathLike


class Receipt(msgspec.Struct, frozen=True, array_like=True):
    """A process's word that its packs and its part are durable."""

    save: str
    rank: int
    part: PartEntry
    tiles: int
    writer: str


class Destination:
    """Making one touches no file, so it can be done before the directory exists."""

    def __init__(self, path: PathLike, options: Options, final: PathLike | None = None) -> None:
        """`final` is where the directory will be, if the caller renames it after the commit."""
        self.options = options
        self.folder = options.folder(path)
        self.final = self.folder if final is None else options.folder(final)
        shared = options.share and options.store_root is not None
        self._store_root = options.folder(options.store_root or "") if shared else None
        self.store: StoreFolders | None = None
        if self._store_root and not StoreFolders(self._store_root, "").holds(self.folder):
            raise UnsupportedError(
                f"{self.final.path}: not under store_root {self._store_root.path}, where "
                "collection would look for it"
            )
        if options.delta and self.folder.remote and not shared:
            raise UnsupportedError(
                f"{self.final.path}: delta=True shares packs between steps, and a bucket has no "
                "hard links; set store_root"
            )

    def refuse_overwrite(self, advice: str) -> None:
        with storage_errors(f"saving {self.final.path}"):
            if self.final.stat(names.ROOT):
                raise ExistsError(f"{self.final.path}: a checkpoint is here already; {advice}")

    def prepare(self) -> StoreFolders | None:
        """Makes the directory, and the store if there is to be one."""
        if self._store_root and not self.store:
            self.store = layout.prepare(self._store_root, self.folder)
        self.folder.make()
        return self.store

    def discard(self, save: str) -> None:
        """Removes what it can of a save that no root names."""
        with contextlib.suppress(OSError):
            files = [file for file in self.folder.list().files if names.save_of(file) == save]
            workers.request_each(self.folder, self.folder.delete, files)
            self.folder.sync()
        # If garbage has filled the disk, no commit will come to collect it.
        if self.store and not self.folder.remote:
            collect.collect_if_due(self.store)

    def abandon(self, save: str) -> None:
        """Cleans up after a failed save, unless it got as far as its root.

        Only the process that commits may call this: no other knows that no root is on its way.
        """
        with contextlib.suppress(OSError, WeftError):
            root = envelope.load(self.folder, names.ROOT, Root)
            if root is None or root.save != save:
                self.discard(save)


def write_part(folder: Folder, part: Part, meter: Meter) -> PartEntry:
    """Makes the part durable, along with the names of the packs beside it."""
    content = envelope.seal(part, folder.path)
    with contextlib.closing(folder.create(names.part_file(part.save, part.rank))) as file:
        file.append([content])
        file.finish()
    folder.sync()
    meter.count(written=len(content))
    return PartEntry(len(content), envelope.checksum(content))


def commit(to: Destination, plan: Plan, receipts: Sequence[Receipt], meter: Meter) -> None:
    """Makes the save a checkpoint, in place of any that was there. One process calls this."""
    folder, save = to.folder, plan.root.save
    with meter.phase("commit"), storage_errors(f"saving {to.final.path}"):
        try:
            store = to.prepare()
            root = _complete(to, plan, receipts)
            content = envelope.seal(root, to.final.path)
            writers = [receipt.writer for receipt in receipts]
            previous = None
            with contextlib.suppress(FileNotFoundError):
                previous = folder.read(names.ROOT, envelope.MAX_BYTES)
            if store:
                lease.confirm(store, writers)
        except BaseException:
            to.discard(save)
            raise

        # The commit point. After most failures the write may still take effect, so all is kept.
        try:
            folder.replace(names.ROOT, content)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                to.abandon(save)
            raise
        meter.count(written=len(content))

        # A collection that scanned before the root was there may be retiring our records.
        try:
            refs = lease.confirm(store, writers) if store else []
        except AbortedError:
            if previous is None:
                folder.delete(names.ROOT)
                folder.sync()
            else:
                folder.replace(names.ROOT, previous)
            to.discard(save)
            raise

        with contextlib.suppress(OSError):
            _sweep(to, save, previous)
        if store:
            collect.collect_if_due(store, len(layout.stems(refs, "record")))


def _complete(to: Destination, plan: Plan, receipts: Sequence[Receipt]) -> Root:
    """The root, once it is certain that every tile is in a part that this process can see."""
    save, where = plan.root.save, to.final.path
    receipts = sorted(receipts, key=lambda receipt: receipt.rank)
    if [(r.save, r.rank) for r in receipts] != [(save, rank) for rank in range(plan.ranks)]:
        raise AbortedError(f"{where}: not all of the {plan.ranks} processes finished this save")
    root = msgspec.structs.replace(
        plan.root,
        parts=[receipt.part for receipt in receipts],
        store=to.store and StoreEntry(to.store.id, to.store.root.path),
    )
    for receipt, planned in zip(receipts, manifest.tiles_per_part(root)):
        if receipt.tiles != planned:
            raise AbortedError(
                f"{where}: process {receipt.rank} wrote {receipt.tiles} of its {planned} tiles"
            )
    if not to.folder.remote:
        for rank in range(plan.ranks):
            if not to.folder.stat(names.part_file(save, rank)):
                raise AbortedError(
                    f"{where}: the files of process {rank} aren't here; all processes must save "
                    "to one shared file system"
                )
    return root


def _sweep(to: Destination, save: str, previous: bytes | None) -> None:
    """Removes the replaced save, and any that was killed here long ago."""
    replaced = None
    with contextlib.suppress(WeftError):
        replaced = previous and envelope.unseal(previous, Root, "").save
    others: dict[str, list[str]] = {}
    for file in to.folder.list().files:
        if (other := names.save_of(file)) and other != save:
            others.setdefault(other, []).append(file)
    # Our own part tells the time on the storage's clock, which may not be this host's.
    part = to.folder.stat(names.part_file(save, 0)) if others.keys() - {replaced} else None
    long_ago = (part.modified or 0) - layout.GRACE if part else 0
    for other, files in others.items():
        stats = map(to.folder.stat, files)
        if other == replaced or all(s and s.modified and s.modified < long_ago for s in stats):
            workers.request_each(to.folder, to.folder.delete, files)
