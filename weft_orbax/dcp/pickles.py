"""Getting data out of DCP's pickles, without importing or calling anything that they name."""

import collections
import io
import pickle
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from weft_orbax.core import dtypes, values
from weft_orbax.core.values import Pickled
from weft_orbax.errors import UnsupportedError

Lookup = Callable[[str, str], Any]


class Record:
    """Stands in for an instance of a class, and keeps what the pickle says of it."""

    kind = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def stand_in(kind: str) -> type[Record]:
    """A new class each time, since a pickle can set attributes on any class that it is given."""
    return type(kind, (Record,), {"kind": kind})


def load(content: bytes, lookup: Lookup) -> Any:
    """`lookup(module, name)` gives what stands in for each global, or raises."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return lookup(module, name)

    return Unpickler(io.BytesIO(content)).load()


def is_plain(value: Any) -> bool:
    try:
        values.encode(value, "")
    except UnsupportedError:
        return False
    return True


def blob_of(value: Any) -> io.BytesIO:
    """The value as a load planner expects it."""
    if isinstance(value, Pickled):
        return io.BytesIO(value.data)
    blob = io.BytesIO()
    torch.save(value, blob)
    blob.seek(0)
    return blob


def value_of(blob: bytes) -> Any:
    """The plain value that `torch.save` wrote in `blob`, or else the blob as `Pickled`."""
    try:
        with zipfile.ZipFile(io.BytesIO(blob)) as archive:
            (entry,) = [e for e in archive.infolist() if e.filename.endswith("/data.pkl")]
            if entry.file_size > len(blob):
                return Pickled(blob)
            value = _revive(load(archive.read(entry), _plain_global), [2 * len(blob)])
    except Exception:  # A pickle can fail in any way, and all mean the same here.
        return Pickled(blob)
    return value if is_plain(value) else Pickled(blob)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
}
_NUMPY = {"dtype", "ndarray", "_reconstruct", "scalar"}


def _plain_global(module: str, name: str) -> Any:
    if module.partition(".")[0] == "numpy" and name in _NUMPY:
        return stand_in(name)
    build = _BUILDERS[f"{module.replace('__builtin__', 'builtins')}.{name}"]
    return lambda *args: build(*args)


def _revive(value: Any, budget: list[int]) -> Any:
    """Turns records into NumPy values. `budget` stops a pickle that repeats one object a lot."""
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError("too many objects")
    if isinstance(value, dict):
        return type(value)({_revive(k, budget): _revive(v, budget) for k, v in value.items()})
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_revive(item, budget) for item in value)
    if not isinstance(value, Record):
        return value
    if value.kind == "scalar":
        return np.frombuffer(value.args[1], _dtype(value.args[0]))[0]
    _, shape, dtype, fortran, content = value.state
    return np.frombuffer(content, _dtype(dtype)).reshape(shape, order="F" if fortran else "C")


def _dtype(record: Record) -> np.dtype:
    dtype = np.dtype(str(record.args[0])).newbyteorder(record.state[1])
    dtypes.name_of(dtype, "")
    return dtype
