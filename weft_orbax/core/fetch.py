"""Reading tiles from packs, in coalesced ranges, and checking each against its id."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from weft_orbax.core import workers
from weft_orbax.core.codec import MAX_STORED_BYTES, BadTile, Codec, tile_id
from weft_orbax.core.geometry import MAX_TILE_BYTES
from weft_orbax.core.index import Stored
from weft_orbax.core.packs import PackFile
from weft_orbax.core.stats import Meter
from weft_orbax.errors import CorruptError
from weft_orbax.storage import Bytes


class Wanted(msgspec.Struct, gc=False):
    stored: Stored
    planes: int
    count: int
    """Bytes in each plane."""
    uses: list[Any]
    """The caller's notes on what the tile is for."""


Deliver = Callable[[Sequence[Wanted], np.ndarray, Codec], None]
"""Takes a run of checked tiles, and their planes in the codec's buffer."""


class Fetcher:
    def __init__(self, locate: Callable[[str], PackFile], meter: Meter) -> None:
        self._locate = locate
        self._meter = meter
        self.packs: dict[str, PackFile] = {}
        """The packs that were read, as they were at the first read."""

    def fetch(
        self,
        tiles: Iterable[Wanted],
        threads: int,
        deliver: Deliver,
        damaged: Callable[[Wanted, str], None],
    ) -> None:
        """Gives every tile to `deliver`, or to `damaged` with the cause."""
        small = threading.Lock()

        def work(spans: Iterator[list[Wanted]]) -> None:
            codec = Codec()
            for span in spans:
                first, last = span[0].stored, span[-1].stored
                length = last.offset + last.length - first.offset
                try:
                    content = self._read(first.pack, first.offset, codec.stored[:length])
                except CorruptError as error:
                    for tile in span:
                        damaged(tile, str(error))
                    continue
                with workers.lane(small, sum(t.planes * t.count for t in span), len(span)):
                    for _, run in itertools.groupby(span, lambda t: (t.planes, t.count)):
                        self._run(list(run), content, first.offset, codec, deliver, damaged)

        workers.drain(deque(_spans(tiles)), threads, work)

    def _run(
        self,
        run: list[Wanted],
        content: Bytes,
        origin: int,
        codec: Codec,
        deliver: Deliver,
        damaged: Callable[[Wanted, str], None],
    ) -> None:
        planes = codec.blank(len(run), run[0].planes, run[0].count)
        good: list[Wanted] = []
        for tile in run:
            start = tile.stored.offset - origin
            stored_bytes = content[start : start + tile.stored.length]
            try:
                self._decode(tile.stored, stored_bytes, planes[len(good)], codec)
                good.append(tile)
            except CorruptError as error:
                damaged(tile, str(error))
        if good:
            deliver(good, planes[: len(good)], codec)

    def base(self, stored: Stored, like: np.ndarray, codec: Codec) -> np.ndarray:
        """The checked planes of a whole tile, in the codec's spare room."""
        planes = codec.blank(1, len(like), like.shape[1], spare=True)[0]
        content = self._read(stored.pack, stored.offset, codec.stored_base[: stored.length])
        self._decode(stored, content, planes, codec)
        return planes

    def _decode(self, stored: Stored, content: Bytes, planes: np.ndarray, codec: Codec) -> None:
        try:
            codec.decode(content, planes)
            if stored.base:
                planes ^= self.base(stored.base, planes, codec)
            if tile_id(planes) != stored.id:
                raise BadTile("it doesn't match its id")
        except BadTile as cause:
            path = self._locate(stored.pack).path
            raise CorruptError(
                f"the tile at byte {stored.offset} of {path} is damaged: {cause}"
            ) from cause

    def _read(self, pack: str, offset: int, into: memoryview) -> Bytes:
        file = self._locate(pack)
        content, stat = file.read(offset, into)
        self.packs.setdefault(pack, file._replace(version=stat.version))
        self._meter.count(read=len(content))
        return memoryview(content)


def _spans(tiles: Iterable[Wanted]) -> Iterator[list[Wanted]]:
    """Groups tiles that lie close together in one pack, as many as fit a codec's buffers."""
    span: list[Wanted] = []
    pack, start, end, raw = "", 0, 0, 0
    for tile in sorted(tiles, key=lambda tile: tile.stored[1:3]):
        _, its_pack, offset, length, _ = tile.stored
        size = tile.planes * tile.count
        if not (
            its_pack == pack
            and 0 <= offset - end <= length // 8
            and offset + length - start <= MAX_STORED_BYTES
            and raw + size <= MAX_TILE_BYTES
        ):
            if span:
                yield span
            span, pack, start, raw = [], its_pack, offset, 0
        span.append(tile)
        end, raw = offset + length, raw + size
    if span:
        yield span
