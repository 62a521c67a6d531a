"""Tiles to planes, ids and stored bytes, and back.

Splitting and merging take a run of equal-sized tiles, so that a few large NumPy calls, which
release the interpreter lock, serve many small tiles.
"""

import struct
from collections.abc import Sequence

import numpy as np
import zstandard
from blake3 import blake3

from weft_orbax.core.dtypes import CARRIER, bits
from weft_orbax.core.geometry import MAX_TILE_BYTES
from weft_orbax.storage import Bytes

MAX_STORED_BYTES = MAX_TILE_BYTES + 4 * 8

_ID_HEADER = struct.Struct("<4sIQ16x")
_LENGTHS = {width: struct.Struct(f"<{width}I") for width in (1, 2, 4, 8)}
_SAMPLE_CHUNKS, _SAMPLE_CHUNK = 16, 256
_SHORTEST_FRAME = 64
_WORTHWHILE = 0.97
_BUFFER = MAX_STORED_BYTES + 32

# Planes of floats hold almost no matches. With the search starved, zstd is nearly pure Huffman:
# several times faster than level 1, and smaller too.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    window_log=17,
    hash_log=6,
    chain_log=6,
    search_log=1,
    min_match=7,
    write_content_size=True,
)


class BadTile(Exception):
    """Stored bytes that don't give the tile. The caller knows the file and the array."""


def tile_id(planes: np.ndarray) -> bytes:
    """The id of a tile whose planes are the rows of a contiguous uint8 matrix."""
    # The header is the key. As a prefix it would put the planes out of step with BLAKE3's SIMD
    # lanes, and triple the time for a small tile.
    return blake3(planes.data, key=_ID_HEADER.pack(b"weft", *planes.shape)).digest()


class Codec:
    """One thread's buffers and zstd contexts. A result is a view, good until the next call."""

    def __init__(self) -> None:
        # One allocation, so that it gets huge pages.
        self._words, self._planes, stored, stored_base = np.empty((4, _BUFFER), np.uint8)
        self.stored, self.stored_base = stored.data, stored_base.data
        """Room for the stored bytes of some tiles, and for those of a delta's base."""
        self._compress = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress
        self._decompress = zstandard.ZstdDecompressor().decompress

    def split(self, blocks: Sequence[np.ndarray], width: int) -> np.ndarray:
        """The planes of equal-sized blocks, as uint8[tile, plane, word]."""
        size = blocks[0].nbytes
        planes = np.ndarray((len(blocks), width, size // width), np.uint8, self._planes)
        words = self._planes if width == 1 else self._words
        for position, block in enumerate(blocks):
            carrier = CARRIER[block.itemsize]
            np.ndarray(block.shape, carrier, words, position * size)[...] = bits(block)
        if width > 1:
            # Read from k bytes in, each word has byte k lowest, and a narrowing cast keeps just
            # that. Unlike a strided copy, the cast is vectorised.
            shifted = np.ndarray(planes.shape, CARRIER[width], words, 0, (size, 1, width))
            np.copyto(planes, shifted, casting="unsafe")
        return planes

    def promising(self, planes: np.ndarray) -> list[bool]:
        """For each plane of a run, whether a sample of it compresses."""
        tiles, width, count = planes.shape
        if count < _SHORTEST_FRAME or tiles * count <= 2 * _SAMPLE_CHUNKS * _SAMPLE_CHUNK:
            return [count >= _SHORTEST_FRAME] * width
        chunk = min(count, _SAMPLE_CHUNK)
        step = count // min(-(-_SAMPLE_CHUNKS // tiles), count // chunk)
        stride = max(tiles // _SAMPLE_CHUNKS, 1)
        shape = (width, tiles // stride, count // step, chunk)
        strides = (count, stride * width * count, step, 1)
        samples = np.ndarray(shape, np.uint8, planes, 0, strides).reshape(width, -1)
        return [
            len(self._compress(sample.tobytes())) < _WORTHWHILE * len(sample) for sample in samples
        ]

    def encode(self, planes: np.ndarray, promising: Sequence[bool]) -> list[Bytes]:
        """One tile's stored bytes, in chunks: each plane's length, and then the planes."""
        width, count = planes.shape
        flat = planes.data.cast("B")
        chunks: list[Bytes] = []
        for position, worth_trying in enumerate(promising):
            plane = flat[position * count : (position + 1) * count]
            frame = self._compress(plane) if worth_trying else plane
            chunks.append(frame if len(frame) < count else plane)
        return [_LENGTHS[width].pack(*map(len, chunks)), *chunks]

    def blank(self, tiles: int, width: int, count: int, spare: bool = False) -> np.ndarray:
        """Room for the planes of a run. The spare room is free until `split` or `merge`."""
        return np.ndarray((tiles, width, count), np.uint8, self._words if spare else self._planes)

    def decode(self, stored: Bytes, planes: np.ndarray) -> None:
        """Fills one tile's planes from its stored bytes. The caller checks the id."""
        width, count = planes.shape
        flat = planes.data.cast("B")
        lengths = _LENGTHS[width]
        start = lengths.size
        if len(stored) < start or start + sum(sizes := lengths.unpack_from(stored)) != len(stored):
            raise BadTile("its plane lengths don't add up")
        try:
            for position, size in enumerate(sizes):
                plane = stored[start : start + size]
                start += size
                if size != count:
                    # zstandard allocates whatever the frame claims.
                    if zstandard.frame_content_size(plane) != count:
                        raise BadTile("a plane has the wrong length")
                    plane = self._decompress(plane)
                flat[position * count : (position + 1) * count] = plane
        except zstandard.ZstdError as cause:
            raise BadTile(f"a plane doesn't decompress ({cause})") from cause

    def merge(self, planes: np.ndarray) -> np.ndarray:
        """The row-major bytes of a run of tiles, as uint8[tile, byte]. It spoils `planes`."""
        tiles, _, count = planes.shape
        target, other = self._words, self._planes
        while planes.shape[1] > 1:
            # Each pass joins neighbouring planes. A widening store, half a word off, does the
            # shift for nothing.
            half = planes.itemsize
            shape, wide = (tiles, planes.shape[1] // 2, count), CARRIER[2 * half]
            target[:half] = 0
            np.copyto(np.ndarray(shape, wide, target, half), planes[:, 1::2])
            joined = np.ndarray(shape, wide, target)
            planes = np.bitwise_or(joined, planes[:, 0::2], out=joined)
            target, other = other, target
        return planes.reshape(tiles, count).view(np.uint8)
