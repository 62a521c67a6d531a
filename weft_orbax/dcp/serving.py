"""Getting weights into a model that has none yet."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from weft_orbax.core import geometry, matching
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.mapping import Mapping
from weft_orbax.core.matching import Matcher
from weft_orbax.core.options import MIB, Options
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter
from weft_orbax.dcp import catalog, fill, tensors
from weft_orbax.dcp.fill import Target
from weft_orbax.dcp.reader import WeftStorageReader
from weft_orbax.storage import PathLike

_READ_AHEAD = 32 * MIB

_log = logging.getLogger("weft_orbax")


def iter_tensors(
    path: PathLike, mapping: Mapping | None = None, **options: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each array's name and a new CPU tensor of it, read as the iterator advances."""
    chosen = Options.of(options)
    source = catalog.open_view(path, chosen, mapping, allow_pickle=False)
    return _tensors(source, chosen)


def _tensors(source: Source, options: Options) -> Iterator[tuple[str, torch.Tensor]]:
    meter, matcher = Meter(options.progress), Matcher(source.leaves, source.path)
    arrays = [leaf for leaf in source.leaves if isinstance(leaf, ArrayInfo)]
    for batch in _batches(arrays, min(_READ_AHEAD, options.memory // 2)):
        targets = []
        for array in batch:
            matcher.named(array.name)  # Raises if two arrays have this name.
            dtype = tensors.torch_dtype(array.dtype, f"{source.path}: {array.name}")
            tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
            targets.append(Target(array, geometry.whole(array.shape), tensor))
        fill.fill(source, targets, options, meter)
        for array, _, tensor in targets:
            yield array.name, tensor


def _batches(arrays: list[ArrayInfo], size: int) -> Iterator[list[ArrayInfo]]:
    """Small neighbours go together, since they share requests to storage."""
    batch: list[ArrayInfo] = []
    room = size
    for array in arrays:
        if batch and array.nbytes > room:
            yield batch
            batch, room = [], size
        batch.append(array)
        room -= array.nbytes
    yield batch


def load_module(
    module: torch.nn.Module,
    reader: WeftStorageReader,
    *,
    prefix: str = "",
    device: torch.device | str = "cpu",
    **load_options: Any,
) -> None:
    """Loads the module's state, giving each tensor on the meta device a place on `device`.

    Tied weights stay tied, and the checkpoint needs only one of their names. `prefix` comes
    before each stored name, and `load_options` go to `dcp.load`.
    """
    stored = reader.read_metadata().state_dict_metadata
    state = module.state_dict(keep_vars=True)
    aliases: dict[object, list[str]] = {}
    for name, value in state.items():
        aliases.setdefault(id(value) if isinstance(value, torch.Tensor) else name, []).append(name)

    target: dict[str, Any] = {}
    missing = []
    for names in aliases.values():
        value = state[names[0]]
        if isinstance(value, torch.Tensor):
            state.update(dict.fromkeys(names, value := _materialized(value, device)))
            present = [name for name in names if prefix + name in stored]
            target |= {prefix + name: value.detach() for name in present}
            missing += [] if present else [f"{prefix}{names[0]}: not in the checkpoint"]
        else:
            target[prefix + names[0]] = value
    matching.refuse(missing, str(reader.path))
    dcp.load(target, storage_reader=reader, **load_options)
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            state[name] = target[prefix + name]
    module.load_state_dict(state, assign=True)
    if left := [name for name, buffer in module.named_buffers() if buffer.is_meta]:
        _log.warning("no state dict has the buffers %s, so they are still on the meta device", left)


def _materialized(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor
    empty = torch.empty_like(tensor.detach(), device=device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(empty, tensor.requires_grad)
    return empty
