"""Filling tensors from a source: in place on the host, and through two buffers elsewhere."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from weft_orbax.core import casts, geometry
from weft_orbax.core.geometry import Box
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import MIB, Options
from weft_orbax.core.source import Cast, Request, Source
from weft_orbax.core.stats import Meter
from weft_orbax.dcp import catalog, tensors
from weft_orbax.dcp.streams import SideStreams


class Target(NamedTuple):
    """A tensor, and the box of a stored array that it is to hold."""

    array: ArrayInfo
    box: Box
    tensor: torch.Tensor


def window_size(options: Options) -> int:
    return min(options.memory // 4, 256 * MIB)


def cast_for(array: ArrayInfo, tensor: torch.Tensor, path: str) -> tuple[str, Cast | None]:
    """The tensor's dtype, and how to get there from the array's."""
    where = f"{path}: {array.name}"
    dtype = tensors.dtype_name(tensor, where)
    if tensor.dtype == catalog.OPAQUE:
        tensors.torch_dtype(array.dtype, where)
    return dtype, casts.choose(array, dtype, path)


def fill(source: Source, targets: Sequence[Target], options: Options, meter: Meter) -> None:
    chosen: dict[tuple[ArrayInfo, torch.dtype], Cast | None] = {}
    changed, requests, distant = [], [], []
    for target in targets:
        array, box, tensor = target
        dtype, cast = cast_for(array, tensor, source.path)
        if cast:
            changed.append((array, dtype))
            chosen[array, tensor.dtype] = cast
        # NumPy would write to an expanded tensor's shared elements, where torch refuses.
        if tensors.is_viewable(tensor) and (tensor.is_contiguous() or all(tensor.stride())):
            requests.append(Request(array, box, tensors.view(tensor), cast))
        else:
            distant.append(target)
    casts.log_narrowing(changed, source.path)
    if requests:
        source.read(requests, meter)
    if distant:
        _fill_through_buffers(source, distant, chosen, window_size(options), meter)


def _fill_through_buffers(
    source: Source,
    targets: Sequence[Target],
    chosen: dict[tuple[ArrayInfo, torch.dtype], Cast | None],
    size: int,
    meter: Meter,
) -> None:
    """Reads into one buffer while the other is on its way to the device."""
    size = min(size, sum(tensors.padded_size(target.tensor) for target in targets))
    streams = SideStreams(target.tensor for target in targets)
    rooms = [
        torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=streams.on_cuda)
        for _ in range(2)
    ]
    in_flight: list[list[torch.cuda.Event]] = [[], []]
    try:
        for turn, window in enumerate(windows(targets, size)):
            for event in in_flight[turn % 2]:
                event.synchronize()
            hosts = tensors.carve(rooms[turn % 2], [target.tensor for target in window])
            requests = [
                Request(array, box, tensors.view(host), chosen.get((array, host.dtype)))
                for (array, box, _), host in zip(window, hosts)
            ]
            source.read(requests, meter)
            in_flight[turn % 2] = streams.copy(zip([target.tensor for target in window], hosts))
    finally:
        streams.synchronize()


def windows(targets: Sequence[Target], size: int) -> Iterator[list[Target]]:
    """The targets, cut and grouped so that `tensors.carve` fits each group in `size` bytes."""
    size -= size % 64
    window: list[Target] = []
    room = size
    for array, box, tensor in targets:
        shape = geometry.shape_of(box)
        for slab in geometry.slabs(shape, size // tensor.itemsize):
            piece = tensor.detach()[geometry.within(slab, geometry.whole(shape))]
            if tensors.padded_size(piece) > room:
                yield window
                window, room = [], size
            moved = tuple([(at + a, at + b) for (at, _), (a, b) in zip(box, slab)])
            window.append(Target(array, moved, piece))
            room -= tensors.padded_size(piece)
    if window:
        yield window
