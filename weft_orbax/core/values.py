"""Plain Python values as data: nothing here runs code when it is decoded."""

import collections
from typing import Any

import msgspec
import numpy as np

from weft_orbax.core import dtypes
from weft_orbax.core.tree import MAX_DEPTH
from weft_orbax.errors import CorruptError, UnsupportedError


class Pickled(msgspec.Struct, frozen=True):
    """An object that isn't plain data. Only `weft_orbax.dcp` unpickles it, and only if allowed."""

    data: bytes


_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
# DecodeError isn't a ValueError in every msgspec that we support.
_MALFORMED = (
    msgspec.DecodeError,
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
)


def encode(value: Any, where: str) -> bytes:
    """Raises UnsupportedError if `value` isn't plain data."""
    return msgspec.msgpack.encode(_tagged(value, where, 0))


def decode(data: bytes, where: str) -> Any:
    try:
        return _untagged(msgspec.msgpack.decode(data), 0)
    except _MALFORMED as cause:
        raise CorruptError(f"{where}: malformed value ({cause})") from cause


def _tagged(value: Any, where: str, depth: int) -> Any:
    kind = type(value)
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"{where}: the value is nested more than {MAX_DEPTH} deep")
    if value is None or kind in (bool, float, bytes):
        return value
    if kind is int:
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if kind is str:
        return ["str", value.encode(errors="surrogatepass")]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is Pickled:
        return ["pickle", value.data]
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value, value.dtype.newbyteorder("="))
        tag = "array" if kind is np.ndarray else "scalar"
        return [tag, dtypes.name_of(array.dtype, where), array.shape, array.tobytes()]
    if kind not in _TAGS:
        raise UnsupportedError(f"{where}: a value of type {kind.__qualname__} can't be stored")
    items = [item for pair in value.items() for item in pair] if isinstance(value, dict) else value
    return [_TAGS[kind], *(_tagged(item, where, depth + 1) for item in items)]


def _untagged(data: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    match data:
        case None | bool() | int() | float() | bytes():
            return data
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["str", bytes(text)]:
            return text.decode(errors="surrogatepass")
        case ["complex", float(real), float(imag)]:
            return complex(real, imag)
        case ["pickle", bytes(blob)]:
            return Pickled(blob)
        case ["array" | "scalar" as tag, str(name), list(shape), bytes(content)] if (
            name in dtypes.ITEMSIZE and all(tag == "array" and length >= 0 for length in shape)
        ):
            array = np.frombuffer(content, dtypes.numpy_dtype(name, tag)).reshape(shape).copy()
            return array if tag == "array" else array[()]
        case [str(tag), *items] if tag in _SEQUENCES:
            return _SEQUENCES[tag]([_untagged(item, depth + 1) for item in items])
        case [str(tag), *items] if tag in _MAPPINGS:
            items = [_untagged(item, depth + 1) for item in items]
            return _MAPPINGS[tag](dict(zip(items[::2], items[1::2], strict=True)))
    raise ValueError("unknown form")
