"""The header of one safetensors file: a length, then JSON that places each array in the data."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from blake3 import blake3

from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.manifest import MAX_ARRAY_BYTES, MAX_AXES, Count
from weft_orbax.core.tree import Key
from weft_orbax.errors import CorruptError, LimitError, UnsupportedError
from weft_orbax.safetensors import documents
from weft_orbax.storage import Bytes, Folder, Stat

DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
METADATA = "__metadata__"

_PAIRS = "F4"  # Its last axis counts numbers, where ours counts bytes that hold two each.
_LENGTH = 8
_SAMPLE = 4096


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_AXES)]
    data_offsets: tuple[Count, Count]


class File(NamedTuple):
    """A file whose header has been checked against its size."""

    folder: Folder
    name: str
    size: int
    version: object
    offsets: dict[ArrayInfo, int]
    """Where each array starts in the file, in rising order."""
    metadata: dict[str, str]
    digest: bytes
    """Of the header and the start of the data."""

    @property
    def path(self) -> str:
        return f"{self.folder.path}/{self.name}"

    def read(self, offset: int, into: memoryview) -> Bytes:
        """`len(into)` bytes of the file as it was when opened. They may lie in `into`."""
        try:
            content, stat = self.folder.read_range(self.name, offset, into)
        except FileNotFoundError as cause:
            raise CorruptError(f"{self.path} was removed after it was opened") from cause
        if stat.version != self.version or len(content) != len(into):
            raise CorruptError(f"{self.path} has changed since it was opened")
        return content


def read_start(folder: Folder, name: str, count: int = 64) -> tuple[bytes, Stat]:
    # Not `Folder.read`, which fetches the whole of an object in a bucket.
    content, stat = folder.read_range(name, 0, np.empty(count, np.uint8).data)
    return bytes(content), stat


def starts_like_one(start: bytes) -> bool:
    return start[_LENGTH : _LENGTH + 1] == b"{"


def read_file(folder: Folder, name: str) -> File:
    where = f"{folder.path}/{name}"
    try:
        start, stat = read_start(folder, name)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as cause:
        raise CorruptError(f"{where} is missing, or is a link to nothing") from cause
    length = int.from_bytes(start[:_LENGTH], "little")
    if start.startswith(b"version https://git-lfs"):
        raise CorruptError(f"{where}: a Git LFS pointer, not the weights; run `git lfs pull`")
    if not starts_like_one(start) or length > documents.MAX_BYTES:
        raise CorruptError(f"{where}: not a safetensors file, or its start is damaged or cut")
    base = _LENGTH + length
    content, _ = read_start(folder, name, base + _SAMPLE)
    if len(content) < base:
        raise CorruptError(f"{where}: cut short, inside its header")
    entries = documents.parse(content[_LENGTH:base], where)
    metadata = entries.pop(METADATA, None)
    metadata = documents.typed({} if metadata is None else metadata, dict[str, str], where)
    offsets, size = _lay_out(entries, base, where)
    file = File(folder, name, size, stat.version, offsets, metadata, blake3(content).digest())
    _check_size(file, stat.size)
    return file


def _lay_out(entries: dict[str, Any], base: int, where: str) -> tuple[dict[ArrayInfo, int], int]:
    """Where each array starts, and where the last ends. They must fill the data exactly."""
    checked = {key: documents.typed(e, _Entry, f"{where}: {key}") for key, e in entries.items()}
    offsets, end = {}, 0
    for name, entry in sorted(checked.items(), key=lambda item: item[1].data_offsets):
        array = _array(name, entry, f"{where}: {name}")
        start, stop = entry.data_offsets
        if stop - start != array.nbytes:
            raise CorruptError(
                f"{where}: {name}: {array} takes {array.nbytes} bytes, and its offsets are "
                f"{start} and {stop}"
            )
        if start != end:
            fault = "overlaps another array's" if start < end else "follows a gap"
            raise CorruptError(f"{where}: {name}: its data {fault}")
        offsets[array], end = base + start, stop
    return offsets, base + end


def _array(name: str, entry: _Entry, where: str) -> ArrayInfo:
    if entry.dtype not in DTYPES:
        raise UnsupportedError(f"{where}: the dtype {entry.dtype[:40]!r} isn't one that we read")
    shape = entry.shape
    if entry.dtype == _PAIRS:
        if not shape or shape[-1] % 2:
            raise UnsupportedError(f"{where}: an F4 array needs a last axis of even length")
        shape = (*shape[:-1], shape[-1] // 2)
    array = ArrayInfo((Key("dict", name),), DTYPES[entry.dtype], shape)
    if math.prod(max(length, 1) for length in shape) * array.itemsize > MAX_ARRAY_BYTES:
        raise LimitError(f"{where}: its shape is over the limit of 16 TiB")
    return array


def _check_size(file: File, size: int | None) -> None:
    if size is None:  # A bucket may not say, so ask for the last byte and the one after.
        tail, _ = file.folder.read_range(file.name, file.size - 1, memoryview(bytearray(2)))
        size = file.size - 1 + len(tail)
    if size > file.size:
        raise CorruptError(
            f"{file.path}: has bytes after its last array, which ends at {file.size}"
        )
    for array, offset in file.offsets.items():
        if offset + array.nbytes > size:
            raise CorruptError(
                f"{file.path}: {array.name}: the file is cut short of its {file.size} bytes"
            )


def encode(arrays: Iterable[ArrayInfo], metadata: dict[str, str], where: str) -> bytes:
    """The start of a file whose data is these arrays, in this order."""
    entries: dict[str, Any] = {METADATA: metadata}
    end = 0
    for array in arrays:
        code, shape = CODES[array.dtype], array.shape
        if code == _PAIRS:
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        entries[array.name] = _Entry(code, shape, (end, end + array.nbytes))
        end += array.nbytes
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)  # Readers that map the file need the data aligned.
    if len(text) > documents.MAX_BYTES:
        raise LimitError(f"{where}: the names and metadata are over safetensors' limit of 100 MB")
    return len(text).to_bytes(_LENGTH, "little") + text
