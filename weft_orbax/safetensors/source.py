"""Safetensors files as a `Source`. They have no checksums, so only their structure is checked."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from blake3 import blake3

from weft_orbax.core import geometry, workers
from weft_orbax.core.geometry import Box
from weft_orbax.core.leaves import ArrayInfo, Leaf
from weft_orbax.core.options import MIB, Options
from weft_orbax.core.source import Request
from weft_orbax.core.stats import Meter
from weft_orbax.errors import CorruptError, storage_errors
from weft_orbax.safetensors import index
from weft_orbax.storage import Folder

_MOST = 8 * MIB
# Reading through a gap of up to this many bytes costs less than another request.
_LOCAL_GAP = 32 << 10
_REMOTE_GAP = MIB


class SafetensorsSource:
    """Each array is a leaf of one flat dict, under its full name. Opening reads the headers."""

    fingerprint = None

    def __init__(self, folder: Folder, name: str, options: Options) -> None:
        self.path = f"{folder.path}/{name}"
        self._threads = options.workers(folder)
        self._gap = _REMOTE_GAP if folder.remote else _LOCAL_GAP
        with storage_errors(f"reading {self.path}"):
            self.files = index.read_files(folder, name)
        self._homes = {array: file for file in self.files for array in file.offsets}
        self.leaves = sorted(self._homes, key=lambda array: array.name)
        pairs = (pair for file in reversed(self.files) for pair in file.metadata.items())
        self.metadata = dict(pairs) or None
        # Not from paths or times, as each host may have its own copy of the files.
        self.identity = blake3(b"".join(file.digest for file in self.files)).hexdigest(8)

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        def work(mine: Iterator[tuple[Request, Box]]) -> None:
            scratch = np.empty(_MOST, np.uint8)
            for request, box in mine:
                self._fill(request, box, scratch, meter)

        tasks = deque((r, box) for r in requests for box in _pieces(r.array, r.box, self._gap))
        meter.expect(sum(r.out.size * r.array.itemsize for r in requests))
        with storage_errors(f"reading {self.path}"), meter.phase("read"):
            workers.drain(tasks, self._threads, work)

    def _fill(self, request: Request, box: Box, scratch: np.ndarray, meter: Meter) -> None:
        array, where = request.array, geometry.within(box, request.box)
        file, strides, out = self._homes[array], _strides(array), request.out[where]
        offset = file.offsets[array] + sum(start * step for (start, _), step in zip(box, strides))
        length = _span(box, strides, array.itemsize)
        direct = not request.cast and out.flags.c_contiguous and out.nbytes == length
        into = (out.reshape(-1).view(np.uint8) if direct else scratch[:length]).data
        try:
            content = file.read(offset, into)
        except CorruptError as error:
            raise CorruptError(f"{self.path}: {array.name}: {error}") from error
        if not (direct and np.may_share_memory(np.frombuffer(content, np.uint8), out)):
            request.put(where, np.ndarray(out.shape, array.carrier, content, strides=strides))
        meter.count(raw=out.size * array.itemsize, read=length)

    def verify(self, meter: Meter, data: bool = True) -> dict[Leaf, str]:
        """With `data`, every byte must be readable. Nothing tells whether it is the right one."""
        faults: dict[Leaf, str] = {}
        scratch = np.empty(_MOST, np.uint8).data
        meter.expect(sum(array.nbytes for array in self.leaves) if data else 0)
        with storage_errors(f"verifying {self.path}"), meter.phase("verify"):
            for file in self.files:
                try:
                    file.read(0, scratch[:1])
                    first = min(file.offsets.values(), default=file.size)
                    for offset in range(first, file.size, _MOST) if data else ():
                        count = len(file.read(offset, scratch[: file.size - offset]))
                        meter.count(raw=count, read=count)
                except CorruptError as error:
                    faults.update(dict.fromkeys(file.offsets, str(error)))
        return faults


def _strides(array: ArrayInfo) -> list[int]:
    shape = array.shape
    return [math.prod(shape[axis + 1 :]) * array.itemsize for axis in range(len(shape))]


def _span(box: Box, strides: Sequence[int], itemsize: int) -> int:
    """The bytes from the box's first element to the end of its last."""
    return itemsize + sum((stop - start - 1) * step for (start, stop), step in zip(box, strides))


def _pieces(array: ArrayInfo, box: Box, gap: int) -> Iterator[Box]:
    """Cuts `box` into boxes that each span a bounded range of the file, with only small gaps."""
    if 0 in geometry.shape_of(box):
        return
    strides = _strides(array)
    for axis, ((start, stop), stride) in enumerate(zip(box, strides)):
        row = _span(box[axis + 1 :], strides[axis + 1 :], array.itemsize)
        if row <= _MOST and stride - row <= gap:
            rows = max(_MOST // stride, 1)
            for outer in itertools.product(*itertools.starmap(range, box[:axis])):
                for first in range(start, stop, rows):
                    span = (first, min(first + rows, stop))
                    yield (*((i, i + 1) for i in outer), span, *box[axis + 1 :])
            return
    yield box  # Of a 0-d array: any other's last axis passes the test above.
