"""The snapshot that `async_save` takes before it returns, in a buffer that is used again."""

import collections
import copy
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.staging import AsyncStager, DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor

from weft_orbax.core import buffers
from weft_orbax.dcp import tensors
from weft_orbax.dcp.streams import SideStreams

# A save's future completes a moment before its thread lets go of the snapshot.
_RELEASE_SECONDS = 0.05


class _Buffer:
    def __init__(self, size: int) -> None:
        (memory,) = buffers.allocate([((size,), np.dtype(np.uint8))], "staging")
        self.bytes = torch.from_numpy(memory)
        self._memory = weakref.ref(memory)
        self.free = threading.Event()
        self._forms: list[tuple[torch.dtype, torch.Size]] = []
        self._carved: list[torch.Tensor] = []
        self._pinned_at = 0
        self._unpin: Callable[[], object] = lambda: None

    def carve(self, likes: list[torch.Tensor]) -> list[torch.Tensor]:
        forms = [(like.dtype, like.shape) for like in likes]
        if forms != self._forms:
            self._forms, self._carved = forms, tensors.carve(self.bytes, likes)
        return self._carved

    def pin(self) -> None:
        """Registers the memory itself: torch's pinned allocator rounds up to a power of two."""
        address = self.bytes.data_ptr()
        # Sending the snapshot to the checkpoint process moves it to shared memory, for good.
        if address != self._pinned_at:
            self._unpin()
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(address, len(self.bytes), 1)
            )
            self._pinned_at = address
            self._unpin = unpin = weakref.finalize(
                self, _unpin, address, self._memory(), self.bytes
            )
            unpin.atexit = False


def _unpin(address: int, *keep_alive: object) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


class WeftStager(AsyncStager):
    """Pass the same one as `async_stager` to each `async_save`. See docs/pytorch.md.

    With `overlap`, `async_save` returns before the copy ends, and the tensors must not change
    until its `staging_completion` is done.
    """

    _synchronize_after_execute = False

    def __init__(self, *, overlap: bool = False) -> None:
        self._overlap = overlap
        self._buffer: _Buffer | None = None

    def stage(self, state_dict: dict[str, Any]) -> Future[dict[str, Any]] | dict[str, Any]:
        """The snapshot stays as it is for as long as the dict that holds it is referenced."""
        found: dict[object, torch.Tensor] = {}
        for tensor in _plain_tensors(state_dict):
            found.setdefault(_identity(tensor), tensor.detach() if tensor.requires_grad else tensor)
        sources = list(found.values())
        buffer = self._take(max(sum(map(tensors.padded_size, sources)), 1))
        streams = SideStreams(sources)
        if streams.on_cuda:
            buffer.pin()
        copies = dict(zip(found, buffer.carve(sources)))
        # Unlike a plain dict, this one can be watched.
        snapshot = collections.OrderedDict(_rebuilt(state_dict, copies))
        weakref.finalize(snapshot, _release, buffer)

        def transfer() -> dict[str, Any]:
            streams.copy(zip(copies.values(), sources))
            streams.synchronize()
            return snapshot

        return _in_background(transfer) if self._overlap else transfer()

    def _take(self, size: int) -> _Buffer:
        """The last buffer if it will do. One that a save still reads is left to that save."""
        buffer, self._buffer = self._buffer, None
        if buffer is None or len(buffer.bytes) < size or not buffer.free.wait(_RELEASE_SECONDS):
            del buffer
            buffer = _Buffer(size)
        buffer.free.clear()
        self._buffer = buffer
        return buffer

    def close(self) -> None:
        """Frees the buffer, once no save is reading it."""
        self._buffer = None


def _release(buffer: _Buffer) -> None:
    buffer.free.set()


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tied weights, which are then copied once."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
        and not (value.is_conj() or value.is_neg())
    )


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Those in the containers that DCP looks into."""
    if isinstance(value, Mapping | list):
        for item in value if isinstance(value, list) else value.values():
            local = item._local_tensor if isinstance(item, DTensor) else item
            if _is_plain(local):
                yield local
            else:
                yield from _plain_tensors(item)


def _rebuilt(value: Any, copies: dict[object, torch.Tensor]) -> Any:
    """A deep copy, in which `copies` stand for the plain tensors."""
    if _is_plain(value):
        return copies[_identity(value)]
    if isinstance(value, DTensor) and _is_plain(value._local_tensor):
        return _with_local(value, copies[_identity(value._local_tensor)])
    if isinstance(value, Mapping):
        mapped: Any = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            mapped[key] = _rebuilt(item, copies)
        return mapped
    if isinstance(value, list):
        return [_rebuilt(item, copies) for item in value]
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if type(value) is torch.Tensor:
        return value.detach().clone()
    staged: Any = DefaultStager(StagingOptions(False, False, False, False)).stage({"": value})
    return staged[""]


def _with_local(tensor: DTensor, local: torch.Tensor) -> DTensor:
    # DTensor.from_local would move `local` back to the mesh's device. And a DTensor that is made
    # from a view takes on its storage offset, with which pickling it crashes the process.
    made = DTensor(local.new_empty(0), tensor._spec, requires_grad=False)
    made._local_tensor = local
    return made


def _in_background(task: Callable[[], dict[str, Any]]) -> Future[dict[str, Any]]:
    future: Future[dict[str, Any]] = Future()

    def run() -> None:
        try:
            future.set_result(task())
        except BaseException as failure:
            future.set_exception(failure)

    threading.Thread(target=run, name="weft-stager").start()
    return future
