"""torch tensors in the core's terms: dtype names, boxes, and NumPy views of their bits."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from weft_orbax.core import dtypes
from weft_orbax.core.geometry import Box, Index
from weft_orbax.errors import UnsupportedError

DTYPES: dict[str, torch.dtype] = {
    name: dtype for name in dtypes.ITEMSIZE if (dtype := getattr(torch, name, None)) is not None
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_IN_NUMPY = {*_CARRIERS.values(), torch.float16, torch.float32, torch.float64}
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def torch_dtype(name: str, where: str) -> torch.dtype:
    if name not in DTYPES:
        raise UnsupportedError(
            f"{where}: torch has no dtype {name}; load it into a tensor of another dtype"
        )
    return DTYPES[name]


def dtype_name(tensor: torch.Tensor, where: str) -> str:
    """Raises unless the tensor's elements are all there is to it."""
    if tensor.dtype not in _NAMES or tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError(
            f"{where}: sparse, nested and quantized tensors aren't supported ({tensor.dtype}, "
            f"{tensor.layout}); use the plain tensors that it is made of"
        )
    if tensor.is_meta:
        raise UnsupportedError(f"{where}: the tensor is on the meta device, and has no data")
    if is_wrapper(tensor) and not _wraps_its_own_elements(tensor):
        raise UnsupportedError(
            f"{where}: a {type(tensor).__name__} holds more than its elements; "
            "use the plain tensors that it is made of"
        )
    return _NAMES[tensor.dtype]


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def _wraps_its_own_elements(tensor: torch.Tensor) -> bool:
    flatten = getattr(tensor, "__tensor_flatten__", None)
    inner = [getattr(tensor, name) for name in flatten()[0]] if flatten else []
    return [(t.dtype, t.shape) for t in inner] == [(tensor.dtype, tensor.shape)]


@functools.lru_cache(maxsize=1024)
def box_at(offsets: tuple[int, ...], lengths: tuple[int, ...]) -> Box:
    return tuple([(start, start + length) for start, length in zip(offsets, lengths)])


def is_viewable(tensor: torch.Tensor) -> bool:
    """Whether NumPy can see the tensor's values where they lie."""
    return tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg() or is_wrapper(tensor))


def view(tensor: torch.Tensor) -> np.ndarray:
    """A viewable tensor's memory, with some dtype of the right size."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return (tensor if tensor.dtype in _IN_NUMPY else _carrier(tensor)).numpy()


def _carrier(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_CARRIERS[tensor.itemsize])


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """`copy_` between tensors of one dtype, even one that torch has no kernels for."""
    if target.itemsize == 1 and not (is_wrapper(target) or is_wrapper(source)):
        target, source = _carrier(target), _carrier(source)
    target.copy_(source, non_blocking=non_blocking)


def padded_size(tensor: torch.Tensor) -> int:
    """The bytes that `carve` sets aside for a copy of the tensor."""
    return -(-tensor.numel() * tensor.itemsize // 64) * 64


def carve(room: torch.Tensor, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Contiguous tensors with the shapes and dtypes of `likes`, side by side in a byte tensor."""
    carved, offset = [], 0
    for like in likes:
        size = like.numel() * like.itemsize
        carved.append(room[offset : offset + size].view(like.dtype).view(like.shape))
        offset += padded_size(like)
    return carved


class Blocks:
    """A tensor that NumPy can't view, brought to the host one block at a time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        if tensor.is_cuda:  # The blocks are taken on other threads, and so on other streams.
            torch.cuda.current_stream(tensor.device).synchronize()

    def __getitem__(self, where: Index) -> np.ndarray:
        block = self._tensor[where]
        host = torch.empty(block.shape, dtype=block.dtype, device="cpu", pin_memory=block.is_cuda)
        copy(host, block)
        return view(host)
