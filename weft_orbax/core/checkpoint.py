"""A checkpoint as NumPy users see it: a mapping from names to lazy arrays."""

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.lib.mixins import NDArrayOperatorsMixin

from weft_orbax.core import buffers, dtypes, geometry, tree
from weft_orbax.core.geometry import Box
from weft_orbax.core.leaves import ArrayInfo, Leaf
from weft_orbax.core.matching import Matcher
from weft_orbax.core.options import Options
from weft_orbax.core.source import Request, Source
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.errors import CorruptError, printable


class Checkpoint(Mapping[str, Any]):
    """Keys are dotted names; a tuple of keys also works, where a name is ambiguous."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.path = source.path
        self.metadata = source.metadata
        self.fingerprint = source.fingerprint
        self.stats = Stats()
        """Of the last read."""
        self.options = options
        self._matcher = Matcher(source.leaves, source.path)

    def __getitem__(self, name: str | tuple[Any, ...]) -> Any:
        leaf = self._matcher.get(name)
        return self._lazy(leaf) if isinstance(leaf, ArrayInfo) else leaf.value

    def __iter__(self) -> Iterator[str]:
        return (leaf.name for leaf in self.source.leaves)

    def __len__(self) -> int:
        return len(self.source.leaves)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}, {len(self)} leaves>"

    def tree(self) -> Any:
        """The saved tree, with a lazy `Array` for each array."""
        return self._tree({a: self._lazy(a) for a in self._arrays()})

    def read(self) -> Any:
        """The saved tree, with every array read into NumPy."""
        arrays = self._arrays()
        loaded = self.fill([(array, geometry.whole(array.shape)) for array in arrays], self.meter())
        return self._tree({a: x[()] if a.origin == "scalar" else x for a, x in zip(arrays, loaded)})

    def verify(self, data: bool = True) -> None:
        """Checks every tile, or only the structure. The error names each damaged array."""
        if faults := self.source.verify(self.meter(), data):
            lines = [f"  {leaf.name}: {cause}" for leaf, cause in faults.items()]
            raise CorruptError("\n".join([f"{self.path} is damaged:", *lines]))

    def meter(self) -> Meter:
        """Starts the statistics of a new read."""
        meter = Meter(self.options.progress)
        self.stats = meter.stats
        return meter

    def fill(self, boxes: list[tuple[ArrayInfo, Box]], meter: Meter) -> list[np.ndarray]:
        forms = [
            (geometry.shape_of(box), dtypes.numpy_dtype(array.dtype, f"{self.path}: {array.name}"))
            for array, box in boxes
        ]
        outs = buffers.allocate(forms, self.path)
        self.source.read([Request(*boxed, out) for boxed, out in zip(boxes, outs)], meter)
        return outs

    def _lazy(self, info: ArrayInfo) -> "Array":
        # NumPy's stubs demand __array_ufunc__, but without one a ufunc reads through __array__.
        return Array(self, info)  # type: ignore[abstract]

    def _arrays(self) -> list[ArrayInfo]:
        return [leaf for leaf in self.source.leaves if isinstance(leaf, ArrayInfo)]

    def _tree(self, arrays: Mapping[Leaf, Any]) -> Any:
        return tree.unflatten(
            (leaf.path, arrays[leaf] if isinstance(leaf, ArrayInfo) else leaf.value)
            for leaf in self.source.leaves
        )


class Array(NDArrayOperatorsMixin):
    """A stored array. Indexing it reads the tiles that the index touches, and gives NumPy.

    Comparisons and arithmetic read all of it.
    """

    def __init__(self, checkpoint: Checkpoint, info: ArrayInfo) -> None:
        self._checkpoint = checkpoint
        self.info = info
        self.name = info.name
        self.shape = info.shape
        self.ndim = len(info.shape)
        self.size = math.prod(info.shape)
        self.nbytes = info.nbytes
        self.sharding = info.sharding

    @property
    def dtype(self) -> np.dtype:
        return dtypes.numpy_dtype(self.info.dtype, f"{self._checkpoint.path}: {self.name}")

    def __repr__(self) -> str:
        return f"<Array {printable(self.name)}: {self.info}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name} is 0-d, and has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self[...])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        box, rest = _bounding_box(index, self.shape, self.name)
        (block,) = self._checkpoint.fill([(self.info, box)], self._checkpoint.meter())
        picked = block[rest]
        return picked if picked.size == block.size else picked.copy()

    def digest(self) -> str:
        """The hex BLAKE3 of the row-major bytes, whatever the mesh. It streams."""
        hasher, meter = blake3(), self._checkpoint.meter()
        for _, block in stream(self._checkpoint.source, self.info, self._checkpoint.options, meter):
            hasher.update(block.reshape(-1).view(np.uint8).data)
        return hasher.hexdigest()


def stream(
    source: Source, array: ArrayInfo, options: Options, meter: Meter
) -> Iterator[tuple[Box, np.ndarray]]:
    """The array's bits in row-major order, as contiguous blocks. Each overwrites the last."""
    most = options.staging_bytes
    room = np.empty(min(array.nbytes, most), np.uint8)
    for box in geometry.slabs(array.shape, most // array.itemsize):
        block = np.ndarray(geometry.shape_of(box), array.carrier, room)
        source.read([Request(array, box, block)], meter)
        yield box, block


def _bounding_box(index: Any, shape: geometry.Shape, name: str) -> tuple[Box, tuple[Any, ...]]:
    """The box that a NumPy index touches, and the index to apply to that box."""
    parts = list(index) if isinstance(index, tuple) else [index]
    spare = len(shape) - sum(part is not None and part is not ... for part in parts)
    ellipses = sum(part is ... for part in parts)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"{name}: too many indices for the shape {list(shape)}")
    box: list[tuple[int, int]] = []
    rest: list[Any] = []
    for part in parts:
        if part is None or part is ...:
            box += geometry.whole(shape[len(box) :][:spare]) if part is ... else ()
            rest.append(part)
            continue
        length = shape[len(box)]
        if isinstance(part, slice):
            picked = range(length)[part]
            first, last = sorted((picked[0], picked[-1])) if picked else (0, -1)
            rest.append(slice(None, None, picked.step))
        elif isinstance(part, bool | np.bool_) or np.ndim(part):
            raise IndexError(f"{name}: index with integers and slices, and then with arrays")
        elif -length <= (position := operator.index(part)) < length:
            first = last = position % length
            rest.append(0)
        else:
            raise IndexError(f"{name}: index {position} is outside the shape {list(shape)}")
        box.append((first, last + 1))
    return (*box, *geometry.whole(shape[len(box) :])), tuple(rest)
