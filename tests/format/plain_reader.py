"""A reader that follows docs/format.md and imports nothing from the package.

It checks every hash, and otherwise assumes that the manifest is well formed.
"""

import collections
import functools
import itertools
import re
import struct
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import zstandard
from blake3 import blake3
from msgspec import msgpack


class Bits(NamedTuple):
    dtype: str
    shape: tuple
    content: bytes


def element_size(dtype):
    width = re.fullmatch(r"[a-z]+(16|32|64|128)", dtype)
    return int(width[1]) // 8 if width else 1


def body(content, kind):
    assert blake3(content[:-32]).digest() == content[-32:]
    assert content[:12] == b"WEFT" + kind + struct.pack("<I", 1)
    return msgpack.decode(content[12:-32])


def value(item):
    if not isinstance(item, list):
        return item
    tag, *rest = item
    sequences = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
    dicts = {"dict": dict, "ordered": collections.OrderedDict, "counter": collections.Counter}
    if tag in sequences:
        return sequences[tag](map(value, rest))
    if tag in dicts:
        return dicts[tag](dict(zip(map(value, rest[::2]), map(value, rest[1::2]))))
    if tag in ("array", "scalar"):
        dtype, shape, content = rest
        array = np.frombuffer(content, getattr(ml_dtypes, dtype, dtype)).reshape(shape)
        return array if tag == "array" else array[()]
    return {
        "str": lambda text: text.decode(errors="surrogatepass"),
        "int": lambda digits: int(digits, 16),
        "complex": complex,
        "pickle": lambda blob: ("pickle", blob),
    }[tag](*rest)


class PlainReader:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.root = body((self.folder / "weft.root").read_bytes(), b"ROOT")
        self.metadata = value(msgpack.decode(self.root["metadata"]))
        self.names = [
            ".".join(str(tuple(key[1]) if isinstance(key[1], list) else key[1]) for key in leaf[1])
            for leaf in self.root["leaves"]
        ]
        self.part = functools.cache(self._part)
        self.met = set()
        """The features of the format that reading has come across."""

    def leaf(self, position):
        entry = self.root["leaves"][position]
        if entry[0] == "value":
            return value(msgpack.decode(entry[2]))
        dtype, planes, layout = entry[2:5]
        bounds, cell, owners = self.root["layouts"][layout][:3]
        shape = tuple(axis[-1] for axis in bounds)
        if 0 in shape:
            return Bits(dtype, shape, b"")
        owners = np.frombuffer(owners, "<u4").reshape([len(axis) - 1 for axis in bounds])
        cuts = [sorted({*axis, *range(0, axis[-1], side)}) for axis, side in zip(bounds, cell)]
        array = np.empty((*shape, element_size(dtype)), np.uint8)
        for number, box in enumerate(itertools.product(*map(itertools.pairwise, cuts))):
            shard = tuple(
                sum(b <= start for b in axis) - 1 for axis, (start, _) in zip(bounds, box)
            )
            tiles, bases = self.part(int(owners[shard]))
            key, place = position * 2**32 + number, array[tuple(slice(*span) for span in box)]
            count = place.size // planes
            base = self._planes(bases[key], planes, count, 0) if key in bases else 0
            place[...] = self._planes(tiles[key], planes, count, base).T.reshape(place.shape)
            self.met |= {f"{planes} planes", f"part {owners[shard]}"}
            self.met |= {"delta"} if key in bases else set()
        self.met |= {"grid"} if cuts != bounds else set()
        return Bits(dtype, shape, array.tobytes())

    def _part(self, rank):
        content = (self.folder / f"{self.root['save']}.{rank}.part").read_bytes()
        assert [len(content), content[-32:]] == self.root["parts"][rank][:2]
        part = body(content, b"PART")
        assert (part["save"], part["rank"]) == (self.root["save"], rank)
        return [
            {
                key: (id_, *part["packs"][pack], offset, length)
                for key, id_, pack, offset, length in struct.iter_unpack("<Q32sIII", part[table])
            }
            for table in ("tiles", "bases")
        ]

    def _pack(self, name):
        own = self.folder / f"{self.root['save']}.{name}.pack"
        if own.exists() or self.root["store"] is None:
            return own
        self.met.add("store")
        id_, location = self.root["store"][:2]
        marker = f".weft/ids/{id_}.id"
        above = (p for p in [self.folder, *self.folder.parents] if (p / marker).exists())
        return next(above, Path(location)) / ".weft" / "packs" / f"{name}.pack"

    def _planes(self, record, planes, count, base):
        id_, pack, size, offset, length = record
        content = self._pack(pack).read_bytes()
        assert len(content) == size
        stored, start, rows = content[offset : offset + length], 4 * planes, b""
        for n in struct.unpack_from(f"<{planes}I", stored):
            plane, start = stored[start : start + n], start + n
            rows += plane if n == count else zstandard.decompress(plane)
            self.met.add("raw" if n == count else "zstd")
        matrix = np.frombuffer(rows, np.uint8).reshape(planes, count) ^ base
        assert (
            blake3(matrix.tobytes(), key=b"weft" + struct.pack("<IQ16x", planes, count)).digest()
            == id_
        )
        return matrix
