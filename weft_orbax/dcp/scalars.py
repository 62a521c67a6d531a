"""Loading values and 0-d arrays, either of which may have the other as its target."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import LoadPlanner, ReadItem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from weft_orbax.core import dtypes, geometry
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value, describe
from weft_orbax.core.source import Request
from weft_orbax.core.values import Pickled
from weft_orbax.dcp import fill, pickles, tensors
from weft_orbax.dcp.fill import Target
from weft_orbax.errors import MismatchError, UnsupportedError

_NUMBERS = (bool, int, float, complex, np.generic, np.ndarray)


class Values:
    """The byte items of a load: `add` each, fill the `targets`, and `commit`."""

    def __init__(self, path: str, planner: LoadPlanner, allow_pickle: bool) -> None:
        self._path = path
        self._planner = planner
        self._state = getattr(planner, "state_dict", {})
        self._allow_pickle = allow_pickle
        self.targets: list[Target] = []
        self._tensors: list[tuple[ReadItem, torch.Tensor]] = []
        self._numbers: list[tuple[ReadItem, Target]] = []
        self._values: list[tuple[ReadItem, Any]] = []

    def add(self, item: ReadItem, leaf: Leaf) -> None:
        held = self._state.get(item.dest_index.fqn)
        if isinstance(leaf, Value) and isinstance(leaf.value, Pickled):
            if not self._allow_pickle:
                raise UnsupportedError(
                    f"{self._path}: {leaf.name}: a pickled object, which could run code as it "
                    "loads; pass allow_pickle=True if you trust the checkpoint"
                )
            self._values.append((item, leaf.value))
        elif isinstance(held, torch.Tensor):
            self._add_tensor(item, leaf, tuple(held.shape))
        elif isinstance(leaf, Value):
            self._values.append((item, leaf.value))
        elif held is None or not isinstance(held, str | bytes | list | tuple):
            dtype = tensors.torch_dtype(leaf.dtype, f"{self._path}: {leaf.name}")
            self.targets.append(Target(leaf, (), torch.empty((), dtype=dtype, device="cpu")))
            self._numbers.append((item, self.targets[-1]))
        else:
            raise self._mismatch(leaf, type(held).__name__)

    def _add_tensor(self, item: ReadItem, leaf: Leaf, shape: geometry.Shape) -> None:
        origin = torch.Size([0] * len(shape))
        item = dataclasses.replace(
            item,
            type=LoadItemType.TENSOR,
            dest_index=MetadataIndex(item.dest_index.fqn, origin),
            dest_offsets=origin,
            storage_offsets=origin,
            lengths=torch.Size(shape),
        )
        tensor = self._planner.resolve_tensor(item)
        self._tensors.append((item, tensor))
        if isinstance(leaf, ArrayInfo) and leaf.shape == shape:
            self.targets.append(Target(leaf, (), tensor))
        elif isinstance(leaf, Value) and isinstance(leaf.value, _NUMBERS):
            data = np.asarray(leaf.value)
            if not data.shape == shape == tuple(tensor.shape):
                raise self._mismatch(leaf, describe(tensor.dtype, shape))
            name = dtypes.name_of(data.dtype, f"{self._path}: {leaf.name}")
            array = ArrayInfo(leaf.path, name, shape)
            host = torch.empty(shape, dtype=tensor.dtype, device="cpu")
            _, cast = fill.cast_for(array, tensor, self._path)
            request = Request(array, geometry.whole(shape), tensors.view(host), cast)
            request.put((...,), dtypes.bits(data))
            tensors.copy(tensor.detach(), host)
        else:
            raise self._mismatch(leaf, describe(tensor.dtype, shape))

    def _mismatch(self, leaf: Leaf, target: str) -> MismatchError:
        return MismatchError(f"{self._path}: {leaf.name}: saved as {leaf}, target is {target}")

    def commit(self) -> None:
        torch.autograd.graph.increment_version([tensor for _, tensor in self._tensors])
        for item, tensor in self._tensors:
            self._planner.commit_tensor(item, tensor)
        numbers = [(item, self._number(item, target)) for item, target in self._numbers]
        for item, value in self._values + numbers:
            self._planner.load_bytes(item, pickles.blob_of(value))

    def _number(self, item: ReadItem, target: Target) -> Any:
        """A 0-d array as the kind of thing that the state dict had in its place."""
        array, _, tensor = target
        held = self._state.get(item.dest_index.fqn)
        if isinstance(held, np.generic) or (
            array.origin == "scalar" and type(held) not in _NUMBERS
        ):
            dtype = dtypes.numpy_dtype(array.dtype, f"{self._path}: {array.name}")
            return tensors.view(tensor).view(dtype)[()]
        return tensor.item() if isinstance(held, _NUMBERS) else tensor
