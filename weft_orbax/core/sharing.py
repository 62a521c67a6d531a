"""Finding a save's tiles in earlier checkpoints, and choosing which of their packs to keep."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from weft_orbax.core import deltas, known
from weft_orbax.core.fetch import Fetcher, Wanted
from weft_orbax.core.index import Stored, Table
from weft_orbax.core.known import Base, Place, Sighting
from weft_orbax.core.options import Options
from weft_orbax.core.packs import PackFile
from weft_orbax.core.shelf import Shelf
from weft_orbax.core.stats import Meter
from weft_orbax.core.store import hints, layout
from weft_orbax.core.store.layout import Tiles
from weft_orbax.storage import Folder

_MOST_DEAD = 0.15
_BASE_CANDIDATES = 4


class Sharing:
    def __init__(self, shelf: Shelf, final: Folder, options: Options, meter: Meter) -> None:
        self._shelf = shelf
        self._options = options
        self._meter = meter
        self._top = shelf.store.root.path if shelf.store else ""
        self._run = _run_of(final, self._top)
        possible = options.share and (shelf.store or not final.remote)
        recalled = known.recall(final.remote) if possible else []
        # This run's come first. Another's copy of a tile may be where no link can reach.
        self._own = [
            sighting
            for sighting in recalled
            if _run_of(sighting.checkpoint, self._top) == self._run
        ]
        self._sightings = self._own + [s for s in recalled if s not in self._own]
        self._origins: dict[str, PackFile] = {}

    def find(self, id_: bytes) -> Stored | None:
        for sighting in self._sightings:
            stored = sighting.tiles.get(id_)
            if stored and (self._options.delta or not stored.base) and self._good(sighting, stored):
                return stored
        return None

    def bases(self, place: Place) -> Iterable[Base]:
        """The whole tiles that have lately been at this place: in this run, if any have."""
        found = [s for s in self._own if place in s.bases] or self._sightings
        good = (b for s in found if (b := s.bases.get(place)) and self._good(s, b.stored))
        return itertools.islice(good, _BASE_CANDIDATES)

    def base_for(self, place: Place, sketch: np.ndarray) -> Base | None:
        return deltas.best_base(sketch, {b.stored: b for b in self.bases(place)}.values())

    def _good(self, sighting: Sighting, stored: Stored) -> bool:
        """Whether the tile was seen in the very copy of each pack that this save would take."""
        for piece in stored.pieces():
            file = sighting.packs.get(piece.pack)
            if file is None or file.version is None:
                return False
            if self._origins.setdefault(piece.pack, file).version != file.version:
                return False
        return True

    def discover(self, tiles: Mapping[bytes, tuple[int, int]]) -> None:
        """Looks in the store for tiles, given as {id: (planes, count)}, and verifies any found."""
        store = self._shelf.store
        assert store
        unknown = {id_: form for id_, form in tiles.items() if not self.find(id_)}
        hooks = hints.hooks_of({id_: planes * count for id_, (planes, count) in unknown.items()})
        for listed, table in hints.follow(store, hooks):
            wanted = [
                Wanted(stored, *unknown.pop(stored.id), [])
                for stored in table.find(table.keys())
                if stored and stored.id in unknown
            ]
            if wanted:
                self._verify(store.packs, listed, table, wanted)
                unknown |= {
                    w.stored.id: (w.planes, w.count) for w in wanted if not self.find(w.stored.id)
                }

    def _verify(self, packs: Folder, listed: Tiles, table: Table, wanted: list[Wanted]) -> None:
        fetcher = Fetcher(
            lambda pack: PackFile(packs, layout.pack_file(pack), table.packs[pack]), self._meter
        )
        bad = set()
        try:
            sighting = Sighting(self._options.folder(listed.checkpoint), listed.part.save)
            threads = self._options.workers(packs)
            fetcher.fetch(wanted, threads, lambda *_: None, lambda w, _: bad.add(w.stored.pack))
        except (OSError, ValueError):
            return  # Such as another user's unreadable pack. The tiles are written again.
        sighting.packs.update({p: file for p, file in fetcher.packs.items() if p not in bad})
        sighting.tiles.update((w.stored.id, w.stored) for w in wanted)
        self._sightings.append(sighting)

    def settle(self, tiles: Sequence[Stored], written: int) -> None:
        """Shelves the packs of `tiles`, less the deadest. `written` is the save's size so far."""
        live: dict[str, int] = {}
        for piece in {piece[1:4] for stored in tiles for piece in stored.pieces()}:
            live[piece[0]] = live.get(piece[0], 0) + piece[2]
        packs = {pack: self._origins[pack] for pack in live if pack not in self._shelf.held}
        # A pack that another run keeps alive costs nothing to pin.
        spared = set()
        for sighting in self._sightings:
            if _run_of(sighting.checkpoint, self._top) != self._run and (
                both := packs.keys() & sighting.packs
            ):
                spared |= both
                known.remember(sighting)
        dead = {pack: file.size - live[pack] for pack, file in packs.items() if pack not in spared}
        excess = sum(dead.values()) - _MOST_DEAD * (written + sum(live.values()))
        for pack in sorted(dead, key=lambda pack: -dead[pack] / packs[pack].size):
            if excess <= 0:
                break
            excess -= dead[pack]
            del packs[pack]
        self._shelf.adopt(packs)
        # Or a base that can't be had would be this run's choice again at every step.
        for pack in packs.keys() - self._shelf.held.keys():
            known.forget(pack, self._own)


def _run_of(checkpoint: Folder, top: str) -> str:
    """The same for all steps of a run: the path above the folder that bears the step's number."""
    above, numbered = re.subn(r"/\d+(/[^/]*[^/\d][^/]*)?$", "", checkpoint.path.removeprefix(top))
    return above if numbered else re.sub(r"/[^/]*\d[^/]*(/\D*)?$", "", above)
