"""Memory for the results of a read."""

import math
from collections.abc import Sequence

import numpy as np

from weft_orbax.core.geometry import Shape
from weft_orbax.errors import LimitError

_ALIGNMENT = 64  # JAX adopts a CPU buffer with this alignment, and copies any other.
_SLAB = 32 << 20


def allocate(wanted: Sequence[tuple[Shape, np.dtype]], where: str) -> list[np.ndarray]:
    """Aligned, uninitialised arrays.

    Neighbours share a slab, which NumPy backs with huge pages. Faulting in small pages would cost
    as much as all the decoding.
    """
    sizes = [-(-math.prod(s) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for s, dtype in wanted]
    remaining = sum(sizes)
    slab, offset, room = np.empty(0, np.uint8), 0, 0
    arrays = []
    for (shape, dtype), size in zip(wanted, sizes):
        if size > room:
            room = size if 4 * size > _SLAB else min(remaining, _SLAB)
            try:
                slab = np.empty(room + _ALIGNMENT, np.uint8)
            except MemoryError as cause:
                raise LimitError(
                    f"{where}: {dtype}{list(shape)} doesn't fit in memory; read a part of it"
                ) from cause
            offset = -slab.ctypes.data % _ALIGNMENT
        arrays.append(np.ndarray(shape, dtype, slab, offset))
        offset, room, remaining = offset + size, room - size, remaining - size
    return arrays
