"""What each fixture holds, by dotted name. NumPy never changes the streams of `RandomState`."""

import collections
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.format.plain_reader import Bits, element_size

FIXTURES = Path(__file__).parent / "fixtures"
METADATA = {"run": "fixture", "seed": 1}

SHARED = """bool int8 uint8 int16 uint16 int32 uint32 float16 bfloat16 float32 complex64
    float8_e4m3fn float8_e5m2""".split()  # noqa: SIM905
WIDE = ["int64", "uint64", "float64", "complex128"]
NARROW = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4, "float6_e2m3fn": 6}
TORCH_ONLY = ["float4_e2m1fn_x2", "complex32"]


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def noise(dtype, shape=(6, 4)):
    """Any bit pattern of the dtype, NaN payloads included."""
    bits = (NARROW | {"bool": 1}).get(dtype, 8)
    content = _random(dtype).randint(0, 2**bits, (*shape, element_size(dtype)), np.uint8)
    return Bits(dtype, shape, content.tobytes())


def as_numpy(bits):
    return np.frombuffer(bits.content, getattr(ml_dtypes, bits.dtype, bits.dtype)).reshape(
        bits.shape
    )


def as_bits(array):
    return Bits(array.dtype.name, array.shape, array.tobytes())


def weights(name, shape, dtype=np.float32):
    return _random(name).normal(0, 0.02, shape).astype(dtype)


def numpy_tree():
    return {
        "dtypes": {dtype: as_numpy(noise(dtype)) for dtype in [*SHARED, *WIDE, *NARROW]},
        "weights": [weights("f32", (32, 32)), (weights("c128", (16, 16), np.complex128),)],
        "edges": {"point": np.array(2.5), "scalar": np.int16(-3), "empty": np.zeros((3, 0))},
        "keys": {7: None, 0.5: True, None: -(2**70), ("a", 1): "é\ud800", "a.b": b"\0"},
        "values": {"complex": 1 - 2j, "set": {3}, "frozen": frozenset({(1, 2)}), "none": []},
    }


def _flat(tree, prefix=""):
    if not (isinstance(tree, dict | list | tuple) and tree):
        return {prefix[:-1]: as_bits(tree) if isinstance(tree, np.ndarray | np.generic) else tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, child in children for k, v in _flat(child, f"{prefix}{key}.").items()}


def grid_tree():
    """More than one cell on each axis, and compressible enough to commit."""
    rows, columns = np.ogrid[:1100, :2100]
    return {"grid": (rows // 200 * 5 + columns // 500).astype(np.uint8)}


def jax_arrays():
    dtypes = {dtype: as_numpy(noise(dtype)) for dtype in [*SHARED, "int4", "float4_e2m1fn"]}
    return dtypes | {"weights": weights("jax", (64, 32), ml_dtypes.bfloat16)}


def torch_tensors():
    dtypes = {dtype: noise(dtype, (5, 3)) for dtype in [*SHARED, *WIDE, *TORCH_ONLY]}
    return dtypes | {"weights": as_bits(weights("torch", (33, 32)))}


def torch_values():
    inner = collections.OrderedDict(a=collections.Counter({3: 2})), np.float32(0.5), np.arange(3)
    return {"step": 12, "betas": (0.9, 0.99), "nested": inner}


def tuning_step(step):
    """A frozen array, and one of which a few elements change at each step."""
    tuned = weights("tuned", (96, 96), ml_dtypes.bfloat16)
    tuned.reshape(-1)[: 50 * step] = step
    return {"frozen": weights("frozen", (48, 48)), "tuned": tuned}


def expected():
    return {
        "numpy": _flat(numpy_tree()),
        "uncompressed": _flat(numpy_tree()),
        "grid": _flat(grid_tree()),
        "orbax/5/default": _flat({"params": jax_arrays(), "step": 5})
        | {"key": as_bits(np.array([0, 42], np.uint32))},
        "dcp": {f"model.{name}": bits for name, bits in torch_tensors().items()} | torch_values(),
        "delta": _flat(tuning_step(2)),
        "store/first/1": _flat(tuning_step(1)),
        "store/second/1": _flat(tuning_step(1)),
        "store/second/2": _flat(tuning_step(2)),
    }
