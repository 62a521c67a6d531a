"""The element types of the format, by name."""

import functools
from typing import Any

import numpy as np

from weft_orbax.errors import UnsupportedError

_NAMES_BY_SIZE = {
    1: """bool int8 uint8 int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6
        uint7 float4_e2m1fn float4_e2m1fn_x2 float6_e2m3fn float6_e3m2fn float8_e3m4 float8_e4m3
        float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e5m3fnu
        float8_e8m0fnu bits8 bits1x8 bits2x4 bits4x2""",
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEMSIZE = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
CARRIER: dict[int, np.dtype] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
CARRIER[16] = np.dtype("V16")


def bits(array: np.ndarray) -> np.ndarray:
    """A view that NumPy copies bit for bit, and at full speed, whatever the dtype."""
    return array.view(CARRIER[array.itemsize])


def word_size(dtype: str) -> int:
    """The bytes in one number; a complex element is two numbers."""
    return ITEMSIZE[dtype] // 2 if "complex" in dtype else ITEMSIZE[dtype]


def is_float(dtype: str) -> bool:
    return "float" in dtype


@functools.cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy computes this in Python, at several microseconds a call.


def name_of(dtype: np.dtype, where: str) -> str:
    name = _name(dtype)
    if name not in ITEMSIZE:
        raise UnsupportedError(f"{where}: arrays of dtype {dtype} can't be stored")
    return name


def name_of_asked(dtype: Any, where: str) -> str:
    """For a dtype as a user wrote it: a name, a scalar type or a dtype."""
    try:
        return name_of(np.dtype(dtype), where)
    except TypeError as cause:
        raise UnsupportedError(f"{where}: {dtype!r} isn't a dtype that can be stored") from cause


@functools.cache
def _lookup(dtype: str) -> np.dtype | None:
    import ml_dtypes  # It takes longer to import than NumPy, and listing leaves doesn't need it.

    kind = getattr(np, dtype, None) or getattr(ml_dtypes, dtype, None)
    return None if kind is None else np.dtype(kind)


def numpy_dtype(dtype: str, where: str) -> np.dtype:
    found = _lookup(dtype)
    if found is None:
        raise UnsupportedError(f"{where}: NumPy and JAX have no dtype {dtype}; load it in torch")
    return found
