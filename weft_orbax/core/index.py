"""Index parts: where each of one process's tiles is stored."""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from weft_orbax.core import codec, names
from weft_orbax.errors import CorruptError

# A tile's key is its leaf's position in the root, times 2**32, plus its number in that array.
_PLACE = [("id", "V32"), ("pack", "<u4"), ("offset", "<u4"), ("length", "<u4")]
RECORD = np.dtype([("key", "<u8"), *_PLACE])


class Stored(NamedTuple):
    """Where a tile's bytes lie. With a `base`, they are the XOR of its planes and the base's."""

    id: bytes
    pack: str
    offset: int
    length: int
    base: "Stored | None" = None

    def pieces(self) -> "tuple[Stored, ...]":
        """Everything that must be read to get the tile."""
        return (self, self.base) if self.base else (self,)


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    save: names.Id
    rank: int
    packs: list[tuple[names.PackName, Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]]]
    """The name and size of every pack that the tiles need."""
    tiles: bytes
    bases: bytes


def tile_key(leaf: int, number: int) -> int:
    return leaf << 32 | number


def build_part(save: str, rank: int, tiles: dict[int, Stored], sizes: dict[str, int]) -> Part:
    """The part for `tiles`, by key. It lists only those packs in `sizes` that they need."""
    positions: dict[str, int] = {}

    def table(rows: Iterable[tuple[int, Stored]]) -> bytes:
        records = [
            (key, s.id, positions.setdefault(s.pack, len(positions)), s.offset, s.length)
            for key, s in rows
        ]
        return np.array(records, RECORD).tobytes()

    ordered = sorted(tiles.items())
    wholes = table(ordered)
    bases = table((key, stored.base) for key, stored in ordered if stored.base)
    return Part(save, rank, [(pack, sizes[pack]) for pack in positions], wholes, bases)


class Table:
    """A part's records, checked and ready for look-up."""

    def __init__(self, part: Part, where: str) -> None:
        self.where = where
        self.packs = dict(part.packs)
        self._names = [name for name, _ in part.packs]
        sizes = np.array([size for _, size in part.packs], np.int64)
        self._tiles = self._checked(part.tiles, sizes)
        self._bases = self._checked(part.bases, sizes)
        if len(self.packs) != len(part.packs):
            raise CorruptError(f"{where}: a pack is listed twice")

    def _checked(self, content: bytes, sizes: np.ndarray) -> np.ndarray:
        if len(content) % RECORD.itemsize:
            raise CorruptError(f"{self.where}: a tile record is cut short")
        records = np.frombuffer(content, RECORD)
        if np.any(records["key"][1:] <= records["key"][:-1]):
            raise CorruptError(f"{self.where}: tiles overlap or are out of order")
        if np.any(records["pack"] >= len(sizes)):
            raise CorruptError(f"{self.where}: a tile is in an unlisted pack")
        ends = records["offset"].astype(np.int64) + records["length"]
        too_long = records["length"] > codec.MAX_STORED_BYTES
        if np.any(too_long | (ends > sizes[records["pack"]])):
            raise CorruptError(f"{self.where}: a tile is too long, or lies outside its pack")
        return records

    def __len__(self) -> int:
        return len(self._tiles)

    def keys(self) -> list[int]:
        return self._tiles["key"].tolist()

    def find(self, keys: Sequence[int]) -> list[Stored | None]:
        wanted = np.array(keys, np.uint64)
        tiles = self._find(self._tiles, wanted)
        if not len(self._bases):
            return tiles
        bases = self._find(self._bases, wanted)
        return [tile and tile._replace(base=base) for tile, base in zip(tiles, bases)]

    def _find(self, records: np.ndarray, keys: np.ndarray) -> list[Stored | None]:
        if not len(records):
            return [None] * len(keys)
        rows = records.take(records["key"].searchsorted(keys), mode="clip").tolist()
        packs = self._names
        return [
            Stored(id_, packs[pack], offset, length) if key == wanted else None
            for wanted, (key, id_, pack, offset, length) in zip(keys.tolist(), rows)
        ]
