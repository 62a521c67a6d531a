"""What the DCP tests share. Ranks in other processes import it too."""

import contextlib
import os
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map_only

from weft_orbax.dcp import WeftStorageReader, WeftStorageWriter

single_process = pytest.mark.filterwarnings("ignore:torch.distributed is")

# DCP's own planner fails on the sub-byte integers and the `bits` types.
DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    and re.fullmatch(r"bool|u?int(8|\d\d)|b?(float|complex).*", name := str(dtype).split(".")[1])
}


def save(state, path, planner=None, **options):
    writer = WeftStorageWriter(path, **options)
    dcp.save(state, storage_writer=writer, planner=planner)
    return writer.stats


def load(state, path, planner=None, **options):
    dcp.load(state, storage_reader=WeftStorageReader(path, **options), planner=planner)
    return state


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def zeros_like(state):
    return tree_map_only(torch.Tensor, torch.zeros_like, state)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextlib.contextmanager
def fails(kind, match):
    """DCP wraps what each rank raised."""
    with pytest.raises(dcp.CheckpointException) as caught:
        yield
    errors = [error for error, _ in caught.value.failures.values()]
    with pytest.raises(kind, match=match):
        raise next((error for error in errors if isinstance(error, kind)), errors[0])


class Wrapped(torch.Tensor):
    """NumPy can't view one, so it takes the path of a tensor on an accelerator."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Wrapped(inner["inner"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))
        if function.is_view or function is torch.ops.aten.clone.default:
            return cls(result)
        return args[0] if function is torch.ops.aten.copy_.default else result


class Payload:
    """Unpickling one makes the directory `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
