"""What a checkpoint says of its leaves, without their array data."""

import math
from typing import Any, Literal

import msgspec
import numpy as np

from weft_orbax.core import dtypes
from weft_orbax.core.tree import Path, dotted

Origin = Literal["jax", "torch", "numpy", "scalar"]


class Sharding(msgspec.Struct, frozen=True):
    """How a framework had laid an array out. It is advice: reading never depends on it."""

    axes: tuple[str, ...] = ()
    """The mesh's axis names; none for a single device."""
    mesh: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()
    """Device ids or ranks, in the mesh's row-major order."""
    spec: tuple[tuple[str, ...], ...] = ()
    """For each leading array axis, the mesh axes that split it."""
    axis_types: tuple[str, ...] = ()
    platform: str | None = None
    memory_kind: str | None = None


class ArrayInfo(msgspec.Struct, frozen=True, eq=False):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    origin: Origin = "numpy"
    sharding: Sharding | None = None
    prng: str | None = None
    """The implementation, if the array is the data of typed PRNG keys."""

    @property
    def name(self) -> str:
        return dotted(self.path)

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.dtype]

    @property
    def carrier(self) -> np.dtype:
        """The dtype in which `dtypes.bits` shows its elements."""
        return dtypes.CARRIER[dtypes.ITEMSIZE[self.dtype]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)


class Value(msgspec.Struct, frozen=True, eq=False):
    """A leaf that isn't an array: a number, a string, None, an empty container."""

    path: Path
    value: Any

    @property
    def name(self) -> str:
        return dotted(self.path)

    def __str__(self) -> str:
        return type(self.value).__name__


Leaf = ArrayInfo | Value


def describe(dtype: object, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def host_leaf(path: Path, leaf: Any) -> tuple[Leaf, np.ndarray | None]:
    """Describes a leaf that lives on the host, and gives its array data if it has any."""
    if isinstance(leaf, np.str_ | np.bytes_):
        leaf = leaf.item()
    # A masked array has more to it than its data, so it is left to be refused as a value.
    if not hasattr(leaf, "__array__") or hasattr(leaf, "fill_value"):
        return Value(path, leaf), None
    data = np.asarray(leaf)
    if not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="))
    origin: Origin = "scalar" if isinstance(leaf, np.generic) else "numpy"
    return ArrayInfo(path, dtypes.name_of(data.dtype, dotted(path)), data.shape, origin), data
