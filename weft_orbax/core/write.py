"""One process's share of a save: shards in, packs and an index part out."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from weft_orbax.core import deltas, dtypes, index, known, tree, workers
from weft_orbax.core.codec import Codec, tile_id
from weft_orbax.core.commit import Destination, Receipt, write_part
from weft_orbax.core.fetch import Fetcher
from weft_orbax.core.geometry import MAX_TILE_BYTES, Box, Overlap
from weft_orbax.core.index import Stored
from weft_orbax.core.known import Base, Place
from weft_orbax.core.manifest import ArrayEntry
from weft_orbax.core.packs import PackFile, PackWriter
from weft_orbax.core.plan import Plan
from weft_orbax.core.sharing import Sharing
from weft_orbax.core.shelf import Shelf
from weft_orbax.core.stats import Meter
from weft_orbax.core.store import hints, lease
from weft_orbax.core.store.layout import Tiles
from weft_orbax.errors import AbortedError, CorruptError, MismatchError, storage_errors
from weft_orbax.storage import Bytes


class Sliceable(Protocol):
    """A NumPy array, or anything that gives one for a `geometry.Index`, from any thread.

    Only the size of its dtype matters. A block may be asked for more than once.
    """

    def __getitem__(self, where: Any, /) -> np.ndarray: ...


class Shard(NamedTuple):
    leaf: int
    """The array's position in the plan."""
    box: Box
    data: Sliceable


class _Piece(msgspec.Struct, gc=False):
    """A tile on its way to storage."""

    key: int
    array: ArrayEntry
    tile: Overlap
    data: Sliceable
    size: int
    hit: Stored | None = None
    base: Base | None = None

    @property
    def place(self) -> Place:
        return tree.dotted(self.array.path), self.array.dtype, self.tile.box


def _form(piece: _Piece) -> tuple[int, int]:
    return piece.array.planes, piece.size // piece.array.planes


_Step = Callable[[list[_Piece], np.ndarray, Codec, PackWriter], None]


class Writer:
    """Call `write` once or more, and then `finish`, inside a `with` block."""

    def __init__(
        self,
        destination: Destination,
        plan: Plan,
        rank: int,
        meter: Meter,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` is called between batches, and stops the save by raising."""
        self._to = destination
        self._options = destination.options
        self._plan = plan
        self._rank = rank
        self._meter = meter
        self._check = check
        self._ids: dict[int, bytes] = {}
        self._stored: dict[bytes, Stored] = {}
        self._claims: dict[bytes, int] = {}
        self._sizes: dict[bytes, int] = {}
        self._sketches: dict[Place, tuple[int, np.ndarray]] = {}
        self._bases: dict[bytes, Base] = {}
        self._deferred: list[_Piece] = []
        self._guard = contextlib.ExitStack()

    def __enter__(self) -> "Writer":
        with contextlib.ExitStack() as guard:
            guard.enter_context(storage_errors(f"saving {self._to.final.path}"))
            guard.enter_context(workers.quick_switching)
            self._shelf = Shelf(self._to.folder, self._plan.root.save, self._to.prepare())
            guard.push(self._clean_up)
            self._sharing = Sharing(self._shelf, self._to.final, self._options, self._meter)
            self._fetcher = Fetcher(self._shelf.held.__getitem__, self._meter)
            self._guard = guard.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._guard.__exit__(*failure)

    def _clean_up(self, kind: object, *_: object) -> None:
        # Without this writer's receipt there can be no root, so nothing needs the save's files.
        if kind is not None:
            self._to.discard(self._plan.root.save)
            if self._shelf.store:
                with contextlib.suppress(OSError):
                    lease.release(self._shelf.store, self._shelf.writer)

    def write(self, shards: Iterable[Shard]) -> None:
        """Stores this rank's tiles of the shards. Their data isn't needed once it returns."""
        with self._meter.phase("write"):
            batches = _batches(self._cut(shards))
            if self._shelf.store:
                batches = self._discover(batches)
            # Misses are written at once. Hits wait until it is known how alive their packs are.
            self._each_run(batches, self._write_or_defer)
            deferred, self._deferred = sorted(self._deferred, key=lambda piece: piece.key), []
            if deferred:
                self._settle(deferred)

    def _cut(self, shards: Iterable[Shard]) -> list[_Piece]:
        pieces = []
        for leaf, box, data in shards:
            array = self._plan.array(leaf)
            first, itemsize = index.tile_key(leaf, 0), dtypes.ITEMSIZE[array.dtype]
            for tile in self._plan.tiles(leaf, box, self._rank):
                pieces.append(_Piece(first + tile.number, array, tile, data, tile.size * itemsize))
        self._meter.expect(sum(piece.size for piece in pieces))
        return pieces

    def _each_run(self, batches: deque[list[_Piece]], step: _Step) -> None:
        """Calls `step` with the planes of each run of like tiles. Its packs end with this call."""
        small = threading.Lock()

        def work(mine: Iterator[list[_Piece]]) -> None:
            codec = Codec()
            with contextlib.closing(PackWriter(self._shelf.start, self._finished)) as pack:
                for batch in mine:
                    self._check()
                    with workers.lane(small, sum(piece.size for piece in batch), len(batch)):
                        for (width, _), group in itertools.groupby(batch, _form):
                            run = list(group)
                            step(
                                run, codec.split([self._block(p) for p in run], width), codec, pack
                            )
                pack.finish()

        workers.drain(batches, self._options.workers(self._to.folder), work)

    def _block(self, piece: _Piece) -> np.ndarray:
        block = piece.data[piece.tile.in_box]
        if block.shape != piece.tile.shape or block.nbytes != piece.size:
            raise MismatchError(
                f"{self._to.final.path}: {tree.dotted(piece.array.path)}: a shard's data doesn't "
                f"have the shape and dtype ({piece.array.dtype}) that were planned for it"
            )
        return block

    def _finished(self, pack: str, file: PackFile) -> None:
        self._shelf.hold(pack, file)
        self._meter.count(written=file.size)

    def _discover(self, batches: deque[list[_Piece]]) -> deque[list[_Piece]]:
        """Looks for the tiles in the store. Gives those that need a second look at their data."""
        forms: dict[bytes, tuple[int, int]] = {}

        def identify(run: list[_Piece], planes: np.ndarray, *_: object) -> None:
            for piece, own in zip(run, planes):
                self._ids[piece.key] = id_ = tile_id(own)
                forms[id_] = _form(piece)

        self._each_run(batches.copy(), identify)
        self._sizes |= {id_: width * count for id_, (width, count) in forms.items()}
        self._sharing.discover(forms)
        if self._options.delta:
            return batches  # Even a hit needs its sketch.
        pieces = [piece for batch in batches for piece in batch]
        for piece in pieces:
            piece.hit = self._sharing.find(self._ids[piece.key])
        self._deferred += [piece for piece in pieces if piece.hit]
        return _batches(piece for piece in pieces if not piece.hit)

    def _write_or_defer(
        self, run: list[_Piece], planes: np.ndarray, codec: Codec, pack: PackWriter
    ) -> None:
        misses = []
        for piece, own in zip(run, planes):
            self._ids[piece.key] = id_ = tile_id(own)
            piece.hit = self._sharing.find(id_)
            if self._options.delta and piece.size >= deltas.SMALLEST_TILE:
                place, sketch = piece.place, deltas.sketch(own)
                self._sketches[place] = piece.key, sketch
                if piece.hit:
                    self._bases |= {base.stored.id: base for base in self._sharing.bases(place)}
                else:
                    piece.base = self._sharing.base_for(place, sketch)
            if piece.hit or piece.base:
                self._deferred.append(piece)
            else:
                misses.append((piece, own))
        self._append(misses, planes, codec, pack)

    def _settle(self, deferred: list[_Piece]) -> None:
        reused = [stored for p in deferred if (stored := p.base.stored if p.base else p.hit)]
        self._sharing.settle(reused, self._meter.stats.written_bytes)
        stable: list[_Piece] = []
        changed: list[_Piece] = []
        shared = 0
        for piece, stored in zip(deferred, reused):
            held = all(needed.pack in self._shelf.held for needed in stored.pieces())
            if piece.hit and held:
                self._stored.setdefault(stored.id, stored)
                shared += piece.size
            else:
                piece.base = piece.base if held else None
                (stable if piece.hit else changed).append(piece)
        self._meter.count(raw=shared, shared=shared)
        # Apart, so that tiles which didn't change settle into packs of their own.
        for pieces in (stable, changed):
            self._each_run(_batches(pieces), self._write_deferred)

    def _write_deferred(
        self, run: list[_Piece], planes: np.ndarray, codec: Codec, pack: PackWriter
    ) -> None:
        for piece, own in zip(run, planes):
            self._ids[piece.key] = tile_id(own)
            if piece.base:
                try:
                    own ^= self._fetcher.base(piece.base.stored, own, codec)
                    self._bases[piece.base.stored.id] = piece.base
                except (CorruptError, OSError):
                    known.forget(piece.base.stored.pack)
                    piece.base = None
        self._append(list(zip(run, planes)), planes, codec, pack)

    def _append(
        self,
        tiles: Sequence[tuple[_Piece, np.ndarray]],
        run: np.ndarray,
        codec: Codec,
        pack: PackWriter,
    ) -> None:
        """Encodes and writes those of a run's `tiles` that the save doesn't have yet."""
        encoded: list[tuple[bytes, list[Bytes], Stored | None]] = []
        promising: list[bool] = []
        for piece, planes in tiles:
            id_ = self._ids[piece.key]
            if id_ not in self._stored and self._claims.setdefault(id_, piece.key) == piece.key:
                if not promising:
                    compress = self._options.compression == "zstd"
                    promising = codec.promising(run) if compress else [False]
                base = piece.base.stored if piece.base else None
                encoded.append((id_, codec.encode(planes, promising), base))
        if encoded:
            self._stored.update((stored.id, stored) for stored in pack.append(encoded))
        self._meter.count(raw=len(tiles) * run[0].size)

    def finish(self) -> Receipt:
        """Makes this rank's packs and part durable. The root is `commit`'s to write."""
        save, folder, shelf = self._plan.root.save, self._to.folder, self._shelf
        with self._meter.phase("index"):
            self._check()
            tiles = {key: self._stored[id_] for key, id_ in self._ids.items()}
            sizes = {pack: file.size for pack, file in shelf.held.items()}
            part = index.build_part(save, self._rank, tiles, sizes)
            shelf.keep(part)
            entry = write_part(folder, part, self._meter)
            if lost := shelf.lost():
                raise AbortedError(f"{lost[0]} was removed during the save")
            if shelf.store:
                wholes = {key: stored for key, stored in tiles.items() if not stored.base}
                listed = Tiles(
                    self._to.final.path, index.build_part(save, self._rank, wholes, sizes)
                )
                shelf.publish(listed, hints.hooks_of(self._sizes))
            if self._options.share:
                self._remember()
        return Receipt(save, self._rank, entry, len(tiles), shelf.writer)

    def _remember(self) -> None:
        folder, final = self._to.folder, self._to.final
        packs = {
            pack: file._replace(folder=final) if file.folder == folder else file
            for pack, file in self._shelf.held.items()
        }
        sighting = known.Sighting(final, self._plan.root.save, packs, self._stored)
        for place, (key, sketch) in self._sketches.items():
            stored = self._stored[self._ids[key]]
            if base := self._bases.get(stored.base.id) if stored.base else Base(stored, sketch):
                sighting.bases[place] = base
        known.remember(sighting)


def _batches(pieces: Iterable[_Piece]) -> deque[list[_Piece]]:
    """Neighbouring tiles, as many as fit a codec's buffers, with like ones side by side."""
    batches: deque[list[_Piece]] = deque()
    room = 0
    for piece in pieces:
        if piece.size > room:
            batches.append([])
            room = MAX_TILE_BYTES
        batches[-1].append(piece)
        room -= piece.size
    for batch in batches:
        batch.sort(key=_form)
    return batches
