"""Reading lazy arrays from their source, in as few passes as the memory for temporaries allows."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from weft_orbax.core import buffers, dtypes, geometry
from weft_orbax.core.geometry import Box
from weft_orbax.core.mapping.lazy import Detour, Lazy, Steps
from weft_orbax.core.source import Cast, Request, Source
from weft_orbax.core.stats import Meter

_BATCH_BYTES = 32 << 20

_Group = list[Detour]
"""Detours with the same inputs and computation, which is done once for them all."""


def steps_for(array: Lazy, box: Box, out: np.ndarray, cast: Cast | None = None) -> Steps:
    return array.route(box, out, cast) if out.size else iter(())


def fill(source: Source, steps: Iterable[Request | Detour], meter: Meter) -> None:
    requests: list[Request] = []
    groups: dict[object, _Group] = {}
    for step in steps:
        if isinstance(step, Detour):
            groups.setdefault((step.inputs, step.compute), []).append(step)
        else:
            requests.append(step)
    if not groups:
        source.read(requests, meter)
    for batch in _batches(groups.values()):
        _fill_batch(source, batch, requests, meter)
        requests = []


def _fill_batch(
    source: Source, batch: Sequence[_Group], others: Sequence[Request], meter: Meter
) -> None:
    inputs = [needed for group in batch for needed in group[0].inputs]
    forms = [(geometry.shape_of(box), _carrier(array)) for array, box in inputs]
    temporaries = buffers.allocate(forms, source.path)
    steps = [step for needed, out in zip(inputs, temporaries) for step in steps_for(*needed, out)]
    fill(source, [*others, *steps], meter)
    blocks = iter(temporaries)
    for group in batch:
        result = group[0].compute(*[next(blocks) for _ in group[0].inputs])
        for _, _, pick, out, cast in group:
            out[...] = dtypes.bits(cast(result[pick])) if cast else result[pick]


def _batches(groups: Iterable[_Group]) -> Iterator[list[_Group]]:
    batch: list[_Group] = []
    room = _BATCH_BYTES
    for band in _bands(groups):
        for run in [band] if _size(band) <= _BATCH_BYTES else [[group] for group in band]:
            if batch and _size(run) > room:
                yield batch
                batch, room = [], _BATCH_BYTES
            batch += run
            room -= _size(run)
    if batch:
        yield batch


def _bands(groups: Iterable[_Group]) -> Iterable[list[_Group]]:
    """The groups that need the same rows of an array. They tend to need the same tiles."""
    bands: dict[object, list[_Group]] = {}
    for group in groups:
        array, box = group[0].inputs[0]
        bands.setdefault((array, box[:1]), []).append(group)
    return bands.values()


def _size(groups: Iterable[_Group]) -> int:
    return sum(
        math.prod(geometry.shape_of(box)) * _carrier(array).itemsize
        for group in groups
        for array, box in group[0].inputs
    )


def _carrier(array: Lazy) -> np.dtype:
    return dtypes.CARRIER[dtypes.ITEMSIZE[array.dtype]]
