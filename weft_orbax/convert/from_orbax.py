"""A stock Orbax checkpoint as a `Source`, with no need of JAX."""

import base64
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
import tensorstore

from weft_orbax.convert import orbax_layout as layout
from weft_orbax.core import dtypes, envelope, outline, steps
from weft_orbax.core.geometry import Box
from weft_orbax.core.leaves import ArrayInfo, Leaf, Origin, Sharding, Value
from weft_orbax.core.source import Request
from weft_orbax.core.stats import Meter
from weft_orbax.core.tree import Key, Path, dotted
from weft_orbax.errors import CorruptError, UnsupportedError
from weft_orbax.storage import Folder

T = TypeVar("T")

_MOST_IN_FLIGHT = 32 << 20  # TensorStore holds each read several times over.
_ORIGINS: dict[str, Origin] = {"jax.Array": "jax", "np.ndarray": "numpy", "scalar": "scalar"}
_PYTHON_NUMBERS = {"bool", "int64", "float64", "complex128"}


class _Mesh(msgspec.Struct):
    shape: tuple[int, ...] = ()
    axis_names: tuple[str, ...] = ()
    axis_types: tuple[str, ...] | None = None
    partition_spec: tuple[str | tuple[str, ...] | None, ...] = ()
    device_mesh: dict[str, Any] | None = None


class OrbaxSource:
    fingerprint = None

    def __init__(self, folder: Folder) -> None:
        self.path = self.identity = folder.path
        self._folder = folder
        tree = self._load(outline.FILE, outline.Outline)
        self.metadata = (
            tree.custom_metadata or self._load(steps.STEP_FILE, layout.Step, b"{}").custom_metadata
        ) or None
        self._strings = self._load(layout.STRINGS, dict[str, str], b"{}")
        self._meshes = self._load(steps.SHARDINGS_FILE, dict[str, str], b"{}")
        notes = self._load(f"{layout.ARRAYS_FOLDER}/{layout.ARRAYS}", layout.Arrays, b"{}")
        self._prngs = {
            note.param_name: (note.ext_metadata or {}).get("random_key_impl")
            for entry in notes.array_metadatas
            for note in entry.values()
        }
        ocdbt = tree.use_ocdbt or bool(folder.stat("manifest.ocdbt"))
        with layout.failing_as(CorruptError, self.path):
            self._kvstore = layout.kvstore(folder, ocdbt)
        self._spec = {
            "driver": "zarr3" if tree.use_zarr3 else "zarr",
            # Otherwise a lost chunk would read as zeros. Old releases left out chunks of zeros.
            "fill_missing_data_reads": not tree.store_array_data_equal_to_fill_value,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
        }
        self._stores: dict[ArrayInfo, Any] = {}
        self.leaves = [self._leaf(entry) for entry in tree.tree_metadata.values()]

    def _load(self, name: str, kind: type[T], default: bytes = b"") -> T:
        try:
            content = self._folder.read(name, envelope.MAX_BYTES)
        except FileNotFoundError:
            content = default
        with layout.failing_as(CorruptError, f"{self.path}/{name}"):
            return msgspec.json.decode(content, type=kind)

    def _leaf(self, entry: outline.LeafEntry) -> Leaf:
        path = _path(entry)
        name, kind = dotted(path), entry.value_metadata.value_type
        where = f"{self.path}: {name}"
        if kind in outline.EMPTY or kind == "NamedTuple":
            return Value(path, outline.EMPTY.get(kind, type(None))())
        if kind == "string":
            if name not in self._strings:
                raise CorruptError(f"{where}: missing from {layout.STRINGS}")
            return Value(path, self._strings[name])
        if kind not in _ORIGINS or entry.value_metadata.skip_deserialize:
            raise UnsupportedError(
                f"{where}: saved as {kind!r} by a custom handler or an old Orbax; restore the "
                "checkpoint with Orbax, and save it with WeftCheckpointer"
            )
        with layout.failing_as(CorruptError, where):
            kvstore = self._kvstore / f"{name}/"
            store = tensorstore.open(self._spec, kvstore=kvstore, open=True, read=True).result()
            dtype = dtypes.name_of(store.dtype.numpy_dtype, where)
            if kind == "scalar" and dtype in _PYTHON_NUMBERS and not store.shape:
                return Value(path, store.read().result().item())
            sharding = self._sharding(name)
        array = ArrayInfo(path, dtype, store.shape, _ORIGINS[kind], sharding, self._prngs.get(name))
        self._stores[array] = store
        return array

    def _sharding(self, name: str) -> Sharding | None:
        text = self._meshes.get(base64.urlsafe_b64encode(name.encode()).decode())
        mesh = msgspec.json.decode(text or "{}", type=_Mesh)
        if not mesh.axis_names:
            return None
        devices = np.ravel(np.array((mesh.device_mesh or {}).get("mesh", []), object))
        return Sharding(
            axes=mesh.axis_names,
            mesh=mesh.shape,
            devices=tuple(d["id"] for d in msgspec.convert(list(devices), list[dict[str, int]])),
            spec=tuple((p,) if isinstance(p, str) else p or () for p in mesh.partition_spec),
            axis_types=tuple(kind.rpartition(".")[2].lower() for kind in mesh.axis_types or ()),
        )

    def chunks(self, array: ArrayInfo) -> list[Box]:
        """The boxes that were compressed as one. Reading some of one costs as much as all."""
        cell = self._stores[array].chunk_layout.write_chunk.shape or ()
        spans = [
            [(start, min(start + side, length)) for start in range(0, length, side)]
            for length, side in zip(array.shape, cell)
        ]
        return list(itertools.product(*spans))

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        meter.expect(sum(r.out.size * r.array.itemsize for r in requests))
        flying: deque[tuple[Request, Any]] = deque()
        size = 0
        for position, request in enumerate(requests, 1):
            index = tuple(itertools.starmap(slice, request.box))
            flying.append((request, self._stores[request.array][index].read()))
            size += request.out.nbytes
            while flying and (size > _MOST_IN_FLIGHT or position == len(requests)):
                oldest, pending = flying.popleft()
                with layout.failing_as(CorruptError, f"{self.path}: {oldest.array.name}"):
                    oldest.put((...,), dtypes.bits(pending.result()))
                size -= oldest.out.nbytes
                meter.count(raw=oldest.out.size * oldest.array.itemsize)

    def verify(self, meter: Meter, data: bool = True) -> dict[Leaf, str]:
        """With `data`, every chunk must be there and decode."""
        faults: dict[Leaf, str] = {}
        for array in self._stores if data else ():
            try:
                for box in self.chunks(array):
                    out = np.empty([stop - start for start, stop in box], array.carrier)
                    self.read([Request(array, box, out)], meter)
            except CorruptError as error:
                faults[array] = str(error)
        return faults


def _path(entry: outline.LeafEntry) -> Path:
    return tuple(
        Key("list", int(key.key))
        if key.key_type == outline.SEQUENCE and key.key.isdecimal()
        else Key("dict", key.key)
        for key in entry.key_metadata
    )
