"""Reading boxes of a checkpoint's arrays, from whichever shards hold them."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weft_orbax.core import deltas, envelope, geometry, known, manifest, names, values, workers
from weft_orbax.core.codec import Codec
from weft_orbax.core.fetch import Fetcher, Wanted
from weft_orbax.core.geometry import Box, Layout, Overlap
from weft_orbax.core.index import Part, Stored, Table, tile_key
from weft_orbax.core.leaves import ArrayInfo, Leaf
from weft_orbax.core.manifest import ArrayEntry
from weft_orbax.core.options import Options
from weft_orbax.core.packs import PackFile
from weft_orbax.core.source import Request
from weft_orbax.core.stats import Meter
from weft_orbax.core.store import layout as store_layout
from weft_orbax.errors import CorruptError, storage_errors
from weft_orbax.storage import Folder


class Use(NamedTuple):
    """A tile's place in an array, and the request, if any, that it serves."""

    array: ArrayInfo
    tile: Overlap
    request: Request | None


class Reader:
    """A checkpoint in our format, as a `Source`. Opening it reads the root alone."""

    def __init__(self, folder: Folder, options: Options) -> None:
        self.folder = folder
        self.path = folder.path
        self._options = options
        self.root = manifest.read_root(folder)
        where = f"{folder.path}/{names.ROOT}"
        self._tile_counts = manifest.validate(self.root, where)
        self.leaves = manifest.leaves_of(self.root, where)
        self.metadata = values.decode(self.root.metadata, where)
        self.fingerprint = self.root.fingerprint
        self.identity = self.root.save
        self._positions = {leaf: position for position, leaf in enumerate(self.leaves)}
        self._tables: dict[int, Table] = {}
        self._pack_sizes: dict[str, int] = {}
        self._sighting = known.Sighting(folder, self.root.save)

    def entry(self, array: ArrayInfo) -> ArrayEntry:
        entry = self.root.leaves[self._positions[array]]
        assert isinstance(entry, ArrayEntry)
        return entry

    def layout(self, array: ArrayInfo) -> Layout:
        return self.root.layouts[self.entry(array).layout]

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        fetcher = Fetcher(self.pack_file, meter)
        sketches: dict[bytes, np.ndarray] = {}

        def deliver(run: Sequence[Wanted], planes: np.ndarray, codec: Codec) -> None:
            if self._options.delta and planes[0].size >= deltas.SMALLEST_TILE:
                for wanted, own in zip(run, planes):
                    base = wanted.stored.base
                    sample = deltas.sketch(fetcher.base(base, own, codec) if base else own)
                    sketches[wanted.stored.id] = sample
            for wanted, content in zip(run, codec.merge(planes)):
                for array, tile, request in wanted.uses:
                    block = np.ndarray(tile.shape, array.carrier, content)
                    request.put(tile.in_box, block[tile.in_tile])
            meter.count(raw=planes.size)

        def damaged(wanted: Wanted, cause: str) -> None:
            _distrust(wanted.stored)
            raise CorruptError(f"{self.path}: {wanted.uses[0].array.name}: {cause}")

        with storage_errors(f"reading {self.path}"):
            with meter.phase("plan"):
                tiles = self.plan([(r.array, r.box, r) for r in requests], meter)
            with meter.phase("read"):
                fetcher.fetch(tiles, self._options.workers(self.folder), deliver, damaged)
        if self._options.share and tiles:
            self._remember(tiles, fetcher.packs, sketches)

    def verify(self, meter: Meter, data: bool = True) -> dict[Leaf, str]:
        faults: dict[Leaf, str] = {}

        def damaged(wanted: Wanted, cause: str) -> None:
            _distrust(wanted.stored)
            for use in wanted.uses:
                faults.setdefault(use.array, cause)

        def deliver(run: Sequence[Wanted], planes: np.ndarray, codec: Codec) -> None:
            meter.count(raw=planes.size)

        arrays = [leaf for leaf in self.leaves if isinstance(leaf, ArrayInfo) and leaf.nbytes]
        with storage_errors(f"verifying {self.path}"), meter.phase("verify"):
            broken = self._load_tables(range(len(self.root.parts)), meter)
            for array in arrays if broken else []:
                if ranks := self.layout(array).owners_of(geometry.whole(array.shape)) & {*broken}:
                    faults[array] = broken[min(ranks)]
            if broken and not faults:
                raise CorruptError(next(iter(broken.values())))
            boxes = [(a, geometry.whole(a.shape), None) for a in arrays if a not in faults]
            tiles = self.plan(boxes, meter)
            bad = self._check_packs()
            for wanted in tiles if bad else []:
                for piece in wanted.stored.pieces():
                    if piece.pack in bad:
                        damaged(wanted, bad[piece.pack])
            if data:
                threads = self._options.workers(self.folder)
                Fetcher(self.pack_file, meter).fetch(tiles, threads, deliver, damaged)
        return faults

    def plan(
        self, boxes: Sequence[tuple[ArrayInfo, Box, Request | None]], meter: Meter
    ) -> list[Wanted]:
        """The distinct stored tiles that the boxes need, each with a `Use` for each need."""
        routed = [(self.entry(array), array, box, request) for array, box, request in boxes]
        regions: dict[tuple[int, Box], ArrayInfo] = {}
        for entry, array, box, _ in routed:
            regions.setdefault((entry.layout, box), array)
        # The parts come first. They must hold as many tiles as the root implies, so a root that
        # claims an absurd size fails before anything lists its tiles.
        needed: dict[int, ArrayInfo] = {}
        for (layout, box), array in regions.items():
            if 0 not in geometry.shape_of(box):
                for rank in self.root.layouts[layout].owners_of(box):
                    needed.setdefault(rank, array)
        for rank, cause in self._load_tables(needed, meter).items():
            raise CorruptError(f"{self.path}: {needed[rank].name}: {cause}")

        overlaps = {region: self.root.layouts[region[0]].overlaps(region[1]) for region in regions}
        lookups: dict[int, list[tuple[int, int, Use]]] = {rank: [] for rank in needed}
        for entry, array, box, request in routed:
            first = tile_key(self._positions[array], 0)
            for tile in overlaps[entry.layout, box]:
                use = Use(array, tile, request)
                lookups[tile.owner].append((first + tile.number, entry.planes, use))
        tiles: dict[tuple[Stored, int, int], Wanted] = {}
        for rank, wanted in lookups.items():
            table = self._tables[rank]
            for (_, planes, use), stored in zip(wanted, table.find([row[0] for row in wanted])):
                if stored is None:
                    raise CorruptError(
                        f"{self.path}: {use.array.name}: a hole at {list(use.tile.box)}, "
                        f"for which {table.where} has no tile"
                    )
                key = (stored, planes, use.tile.size * use.array.itemsize // planes)
                if key in tiles:
                    tiles[key].uses.append(use)
                else:
                    tiles[key] = Wanted(*key, [use])
        meter.expect(sum(planes * count for _, planes, count in tiles))
        return list(tiles.values())

    def tiles(self, array: ArrayInfo) -> Iterator[tuple[Box, Stored]]:
        """Each tile of the array, with its id and location. No array data is read."""
        with storage_errors(f"reading {self.path}"):
            planned = self.plan([(array, geometry.whole(array.shape), None)], Meter())
        return ((use.tile.box, wanted.stored) for wanted in planned for use in wanted.uses)

    def packs(self) -> dict[str, PackFile]:
        """Every pack that the checkpoint needs, and where it is found."""
        with storage_errors(f"reading {self.path}"):
            for cause in self._load_tables(range(len(self.root.parts)), Meter()).values():
                raise CorruptError(cause)
            return {pack: self.pack_file(pack) for pack in self._pack_sizes}

    def pack_file(self, pack: str) -> PackFile:
        name, size = names.pack_file(self.root.save, pack), self._pack_sizes[pack]
        if self.root.store and name not in self._own_files and self._store:
            return PackFile(self._store.packs, store_layout.pack_file(pack), size)
        return PackFile(self.folder, name, size)

    @functools.cached_property
    def _own_files(self) -> set[str]:
        return set(self.folder.list().files)

    @functools.cached_property
    def _store(self) -> store_layout.StoreFolders | None:
        assert self.root.store
        return store_layout.find(self.folder, self.root.store, self._options)

    def _load_tables(self, ranks: Iterable[int], meter: Meter) -> dict[int, str]:
        """Loads the parts, and says what is wrong with each that can't be used."""

        def load(rank: int) -> str | None:
            try:
                table = self._read_table(rank, meter)
            except CorruptError as error:
                return str(error)
            self._pack_sizes.update(table.packs)
            self._tables[rank] = table
            return None

        missing = [rank for rank in ranks if rank not in self._tables]
        causes = workers.request_each(self.folder, load, missing)
        return {rank: cause for rank, cause in zip(missing, causes) if cause}

    def _read_table(self, rank: int, meter: Meter) -> Table:
        name, expected = names.part_file(self.root.save, rank), self.root.parts[rank]
        where = f"{self.path}/{name}"
        try:
            content = self.folder.read(name, expected.length + 1)
        except (FileNotFoundError, IsADirectoryError) as cause:
            raise CorruptError(
                f"{where} is missing, or the checkpoint was replaced while it was being read"
            ) from cause
        meter.count(read=len(content))
        if (len(content), envelope.checksum(content)) != (expected.length, expected.checksum):
            raise CorruptError(f"{where}: damaged, cut or extended (it doesn't match the root)")
        part = envelope.unseal(content, Part, where)
        if (part.save, part.rank) != (self.root.save, rank):
            raise CorruptError(f"{where}: belongs to another save or process")
        table = Table(part, where)
        if len(table) != self._tile_counts[rank]:
            raise CorruptError(
                f"{where}: has {len(table)} tiles where the root has {self._tile_counts[rank]}, "
                "so the shards leave holes or overlap"
            )
        return table

    def _check_packs(self) -> dict[str, str]:
        """What is wrong with each pack that is missing or has the wrong size."""

        def check(pack: str) -> str | None:
            try:
                self.pack_file(pack).check_size()
            except CorruptError as error:
                return str(error)
            return None

        causes = workers.request_each(self.folder, check, self._pack_sizes)
        return {pack: cause for pack, cause in zip(self._pack_sizes, causes) if cause}

    def _remember(
        self, tiles: list[Wanted], packs: dict[str, PackFile], sketches: dict[bytes, np.ndarray]
    ) -> None:
        sighting = self._sighting
        # What was verified in a pack that has since changed, or been distrusted, is void.
        if any(sighting.packs.get(pack, file) != file for pack, file in packs.items()):
            sighting = self._sighting = known.Sighting(self.folder, self.root.save)
        sighting.packs.update(packs)
        sighting.tiles.update((wanted.stored.id, wanted.stored) for wanted in tiles)
        for wanted in tiles if sketches else []:
            if (sketch := sketches.get(wanted.stored.id)) is not None:
                base = known.Base(wanted.stored.base or wanted.stored, sketch)
                for array, tile, _ in wanted.uses:
                    sighting.bases[array.name, array.dtype, tile.box] = base
        known.remember(sighting)


def _distrust(stored: Stored) -> None:
    for piece in stored.pieces():
        known.forget(piece.pack)
