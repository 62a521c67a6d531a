"""A checkpoint written by DCP's `FileSystemWriter`, as a `Source`."""

import contextlib
import io
import math
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
import zstandard
from blake3 import blake3

from weft_orbax.core import dtypes, envelope, geometry, marker, placement, tree, workers
from weft_orbax.core.geometry import Box
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.options import Options
from weft_orbax.core.source import Request, check_fingerprint
from weft_orbax.core.stats import Meter
from weft_orbax.dcp import outline, pickles, tensors
from weft_orbax.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsupportedError,
    WeftError,
    storage_errors,
)
from weft_orbax.storage import PathLike

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Counts = tuple[_Count, ...]

_DCP = "torch.distributed.checkpoint"
_NEEDED = {
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class _Extent(msgspec.Struct, frozen=True):
    """Where an item's bytes are. The file must lie in the checkpoint's own directory."""

    relative_path: Annotated[str, msgspec.Meta(pattern=r"\A\w[^/\\\x00]*\Z")]
    offset: _Count
    length: _Count
    transform_descriptors: tuple[str, ...] | None = None


class _Chunk(msgspec.Struct, frozen=True, eq=False):
    array: ArrayInfo
    box: Box
    extent: _Extent


class StockSource:
    """Values that aren't plain data appear as `Pickled`, and are never unpickled here.

    `allow_pickle` lets the metadata name other classes, and a chunk hold more than a plain tensor.
    """

    metadata = None
    fingerprint = None

    def __init__(self, path: PathLike, options: Options, allow_pickle: bool = False) -> None:
        self._folder = options.folder(path)
        self._options = options
        self._allow_pickle = allow_pickle
        self.path = self._folder.path
        with storage_errors(f"reading {self.path}"):
            if not marker.is_stock(self._folder):
                raise NotFoundError(f"{self.path}: no {marker.NAME} from stock DCP is here")
            content = self._folder.read(marker.NAME, envelope.MAX_BYTES)
        self.identity = blake3(content).hexdigest()
        self.leaves: list[Leaf] = []
        self._chunks: dict[Leaf, list[_Chunk]] = {}
        self._kept: tuple[_Chunk, np.ndarray] | None = None
        with _malformed(f"{self.path}/{marker.NAME}"):
            self._describe(pickles.load(content, self._stand_in).state)
        if (clash := tree.first_clash(leaf.path for leaf in self.leaves)) is not None:
            raise CorruptError(f"{self.path}: {tree.dotted(clash)}: two leaves claim this place")
        check_fingerprint(self, options.fingerprint)

    def _stand_in(self, module: str, name: str) -> Any:
        if module == "torch" and name == "Size":
            return lambda sizes: tuple(sizes)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return name
        if name in _NEEDED.get(module, ()) or self._allow_pickle:
            return pickles.stand_in(name)
        raise UnsupportedError(
            f"{self.path}/{marker.NAME}: the pickle names {module}.{name}, which DCP's metadata "
            "doesn't need; pass allow_pickle=True if you trust the checkpoint"
        )

    def _describe(self, metadata: dict[str, Any]) -> None:
        extents = {
            (index.state["fqn"], index.state.get("offset")): msgspec.convert(info.state, _Extent)
            for index, info in metadata["storage_data"].items()
        }
        for name, item in metadata["state_dict_metadata"].items():
            where = f"{self.path}: {name}"
            keys = outline.keys_of(name, metadata.get("planner_data"))
            path = outline.path_of(msgspec.convert(keys, tuple[str | int, ...]))
            if item.kind == "BytesStorageMetadata":
                blob = self._bytes(extents[name, None], where, Meter())
                self.leaves.append(Value(path, pickles.value_of(blob)))
                continue
            dtype = item.state["properties"].state[0]
            if dtype not in dtypes.ITEMSIZE:
                raise UnsupportedError(f"{where}: arrays of dtype {dtype} can't be read")
            array = ArrayInfo(path, dtype, msgspec.convert(item.state["size"], _Counts), "torch")
            self.leaves.append(array)
            self._chunks[array] = []
            for chunk in item.state["chunks"]:
                at, sizes = (msgspec.convert(chunk.state[k], _Counts) for k in ("offsets", "sizes"))
                if 0 not in sizes:
                    box = tensors.box_at(at, sizes)
                    self._chunks[array].append(_Chunk(array, box, extents[name, at]))

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        for array in {request.array for request in requests}:
            self._check_cover(array)
        uses: dict[_Chunk, list[tuple[Request, Box]]] = {}
        for request in requests:
            for chunk in self._chunks[request.array]:
                if (box := geometry.intersect(chunk.box, request.box)) is not None:
                    uses.setdefault(chunk, []).append((request, box))
        meter.expect(sum(map(_size, uses)))

        def work(chunks: Iterator[_Chunk]) -> None:
            for chunk in chunks:
                kept = self._kept
                data = kept[1] if kept and kept[0] is chunk else self._load(chunk, meter)
                for request, box in uses[chunk]:
                    block = data[geometry.within(box, chunk.box)]
                    request.put(geometry.within(box, request.box), block)
                # A chunk loads whole, and a caller that streams will be back for the rest.
                self._kept = None if box == chunk.box else (chunk, data)
                meter.count(raw=_size(chunk))

        # A chunk is in memory twice as it loads.
        fit = self._options.memory // (2 * max(map(_size, uses), default=1))
        with meter.phase("read"):
            workers.drain(deque(uses), min(self._options.workers(self._folder), fit or 1), work)

    def verify(self, meter: Meter, data: bool = True) -> dict[Leaf, str]:
        faults: dict[Leaf, str] = {}
        for array, chunks in self._chunks.items():
            assert isinstance(array, ArrayInfo)
            try:
                self._check_cover(array)
                for chunk in chunks:
                    if data:
                        meter.count(raw=self._load(chunk, meter).nbytes)
                    else:
                        self._check_extent(chunk.extent, f"{self.path}: {array.name}")
            except CorruptError as error:
                faults[array] = str(error)
        return faults

    def _check_cover(self, array: ArrayInfo) -> None:
        domains = [(chunk.box, 0) for chunk in self._chunks[array]]
        try:
            placement.place(array.shape, domains, f"{self.path}: {array.name}")
        except MismatchError as cause:
            raise CorruptError(str(cause)) from cause

    def _check_extent(self, extent: _Extent, where: str) -> None:
        with storage_errors(f"reading {where}"):
            stat = self._folder.stat(extent.relative_path)
        if stat is None or (stat.size is not None and stat.size < extent.offset + extent.length):
            raise CorruptError(f"{where}: {extent.relative_path} is missing or cut")

    def _bytes(self, extent: _Extent, where: str, meter: Meter) -> bytes:
        self._check_extent(extent, where)
        with storage_errors(f"reading {where}"):
            room = np.empty(extent.length, np.uint8).data
            content, _ = self._folder.read_range(extent.relative_path, extent.offset, room)
        meter.count(read=len(content))
        for transform in extent.transform_descriptors or ():
            if not transform.startswith("stream.zstd/1"):
                raise UnsupportedError(f"{where}: saved with the unknown extension {transform}")
            content = zstandard.ZstdDecompressor().stream_reader(content).readall()
        return bytes(content)

    def _load(self, chunk: _Chunk, meter: Meter) -> np.ndarray:
        where = f"{self.path}: {chunk.array.name}"
        with _malformed(where):
            file = io.BytesIO(self._bytes(chunk.extent, where, meter))
            _check_sums(file, where)
            tensor = torch.load(file, map_location="cpu", weights_only=not self._allow_pickle)
            found = (tensors.dtype_name(tensor, where), tuple(tensor.shape))
        if found != (chunk.array.dtype, geometry.shape_of(chunk.box)):
            raise CorruptError(f"{where}: the chunk at {list(chunk.box)} holds {found}")
        viewable = tensors.is_viewable(tensor)
        return dtypes.bits(tensors.view(tensor) if viewable else tensors.Blocks(tensor)[(...,)])


def _size(chunk: _Chunk) -> int:
    return math.prod(geometry.shape_of(chunk.box)) * chunk.array.itemsize


def _check_sums(file: io.BytesIO, where: str) -> None:
    """`torch.save` records CRCs unless told not to, and `torch.load` ignores them."""
    with zipfile.ZipFile(file) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise CorruptError(f"{where}: a chunk is damaged (its CRC doesn't match)")
    file.seek(0)


@contextlib.contextmanager
def _malformed(where: str) -> Iterator[None]:
    """Pickles, and what is built from them, can fail in any way."""
    try:
        yield
    except WeftError:
        raise
    except Exception as cause:
        raise CorruptError(f"{where}: malformed ({type(cause).__name__}: {cause})") from cause
