"""Copying a checkpoint, or a step with all its items, to a directory that stands alone."""

import contextlib
import dataclasses
from collections.abc import Sequence

import msgspec
import numpy as np

from weft_orbax.core import geometry, index, names, steps, workers
from weft_orbax.core.codec import Codec
from weft_orbax.core.commit import Destination, Receipt, commit, write_part
from weft_orbax.core.fetch import Fetcher, Wanted
from weft_orbax.core.index import Stored
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import MIB, Options
from weft_orbax.core.packs import PackFile, PackWriter
from weft_orbax.core.plan import Plan
from weft_orbax.core.read import Reader
from weft_orbax.core.shelf import Shelf
from weft_orbax.core.stats import Meter
from weft_orbax.core.store.layout import HOME, under
from weft_orbax.errors import CorruptError, ExistsError, NotFoundError, UnsupportedError
from weft_orbax.storage import Folder
from weft_orbax.storage.local import LocalFolder

_CHUNK = 8 * MIB


def copy(source: Folder, destination: Folder, options: Options, meter: Meter) -> None:
    """Copies everything under `source`. The copy counts as a checkpoint only once it is whole."""
    if under(destination, source):
        raise UnsupportedError(f"{destination.path}: inside {source.path}, which is being copied")
    if any(destination.list()):
        raise ExistsError(f"{destination.path}: not empty; copy to a new directory")
    home = source.child(HOME)
    tree = {
        folder.path.removeprefix(source.path).lstrip("/"): (folder, files)
        for folder, files in source.walk()
        if not under(folder, home)
    }
    if not any(names.ROOT in files for _, files in tree.values()):
        raise NotFoundError(f"{source.path}: no checkpoint here, nor a step that holds one")

    # A directory is published by its rename, and a bucket prefix by the file that comes last.
    draft = destination
    if isinstance(destination, LocalFolder):
        draft = LocalFolder(f"{destination.path}{steps.DRAFT_SUFFIX}-{names.new_id()}")
    options = dataclasses.replace(options, share=False, delta=False)
    try:
        for name, (folder, files) in sorted(tree.items(), reverse=True):
            _copy_folder(folder, files, draft.child(name) if name else draft, options, meter)
        if isinstance(draft, LocalFolder):
            draft.rename(destination)
    except BaseException:
        with contextlib.suppress(OSError):
            _erase(draft)
        raise


def _copy_folder(
    source: Folder, files: Sequence[str], to: Folder, options: Options, meter: Meter
) -> None:
    to.make()
    for name in files:
        if name not in (names.ROOT, *steps.SIGNS) and not names.save_of(name):
            _copy_file(source, name, to)
    if names.ROOT in files:
        _copy_checkpoint(Reader(source, options), Destination(to.path, options), meter)
    for name in steps.SIGNS:
        if name in files:
            _copy_file(source, name, to)
    if to.remote and steps.STEP_FILE in files and steps.COMMIT_FILE not in files:
        to.replace(steps.COMMIT_FILE, b"Copied by weft_orbax.\n")
    to.sync()


def _copy_file(source: Folder, name: str, to: Folder) -> None:
    room, offset = np.empty(_CHUNK, np.uint8).data, 0
    with contextlib.closing(to.create(name)) as file:
        while offset % _CHUNK == 0 and (chunk := source.read_range(name, offset, room)[0]):
            file.append([chunk])
            offset += len(chunk)
        file.finish()


def _copy_checkpoint(reader: Reader, to: Destination, meter: Meter) -> None:
    """Writes the tiles afresh, so the copy has no deltas, and no bytes of other checkpoints."""
    # With an id of its own, the copy is nothing to the store that the original is in.
    plan = Plan(reader.root, len(reader.root.parts)).with_id(names.new_id())
    save = plan.root.save
    firsts = {
        leaf: index.tile_key(position, 0)
        for position, leaf in enumerate(reader.leaves)
        if isinstance(leaf, ArrayInfo)
    }
    tiles = reader.plan([(array, geometry.whole(array.shape), None) for array in firsts], meter)
    shelf = Shelf(to.folder, save, None)
    with meter.phase("write"):
        moved = _rewrite(reader, tiles, shelf, to.options, meter)
    with meter.phase("verify"):
        Fetcher(shelf.held.__getitem__, meter).fetch(
            moved, to.options.workers(to.folder), lambda *_: None, _raise_damaged
        )
    tables: list[dict[int, Stored]] = [{} for _ in range(plan.ranks)]
    for wanted in moved:
        for array, tile, _ in wanted.uses:
            tables[tile.owner][firsts[array] + tile.number] = wanted.stored
    sizes = {pack: file.size for pack, file in shelf.held.items()}
    receipts = []
    for rank, table in enumerate(tables):
        entry = write_part(to.folder, index.build_part(save, rank, table, sizes), meter)
        receipts.append(Receipt(save, rank, entry, len(table), shelf.writer))
    commit(to, plan, receipts, meter)


def _rewrite(
    reader: Reader, tiles: list[Wanted], shelf: Shelf, options: Options, meter: Meter
) -> list[Wanted]:
    """Checks the tiles and writes them whole to the shelf. Gives them at their new places."""
    moved: list[Wanted] = []
    packs: dict[Codec, PackWriter] = {}  # Each worker has one codec.

    def finished(pack: str, file: PackFile) -> None:
        shelf.hold(pack, file)
        meter.count(written=file.size)

    def deliver(run: Sequence[Wanted], planes: np.ndarray, codec: Codec) -> None:
        pack = packs.setdefault(codec, PackWriter(shelf.start, finished))
        worth = (
            codec.promising(planes) if options.compression == "zstd" else [False] * run[0].planes
        )
        places = pack.append(
            [(wanted.stored.id, codec.encode(own, worth), None) for wanted, own in zip(run, planes)]
        )
        moved.extend([msgspec.structs.replace(w, stored=place) for w, place in zip(run, places)])
        meter.count(raw=planes.size)

    threads = max(options.workers(reader.folder), options.workers(shelf.folder))
    try:
        Fetcher(reader.pack_file, meter).fetch(tiles, threads, deliver, _raise_damaged)
        workers.request_each(shelf.folder, PackWriter.finish, packs.values())
    finally:
        for pack in packs.values():
            pack.close()
    return moved


def _raise_damaged(wanted: Wanted, cause: str) -> None:
    raise CorruptError(f"{wanted.uses[0].array.name}: {cause}")


def _erase(draft: Folder) -> None:
    for folder, files in sorted(draft.walk(), key=lambda entry: entry[0].path, reverse=True):
        folder.delete(names.ROOT)
        workers.request_each(folder, folder.delete, files)
        folder.prune()
