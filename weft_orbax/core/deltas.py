"""Deciding, from a small sample, whether a tile is worth storing as a delta."""

from collections.abc import Iterable

import numpy as np

from weft_orbax.core.known import Base

SMALLEST_TILE = 16 << 10
_SAMPLES = 512
_WORTHWHILE = 0.8
"""A delta pins its base and costs a second read, so it must be this much smaller."""


def sketch(planes: np.ndarray) -> np.ndarray:
    """Evenly spread words of a tile. An odd step keeps them from falling in one column."""
    return planes[:, :: planes.shape[1] // _SAMPLES | 1].copy()


def best_base(own: np.ndarray, candidates: Iterable[Base]) -> Base | None:
    """The candidate that suits a tile with the sketch `own`, if any pays."""
    costs = [(_bits(own ^ c.sketch), c) for c in candidates if c.sketch.shape == own.shape]
    if not costs:
        return None
    cost, base = min(costs, key=lambda pair: pair[0])
    return base if cost < _WORTHWHILE * _bits(own) else None


def _bits(planes: np.ndarray) -> float:
    """The entropy of a word, with its planes coded apart."""
    symbols = planes + 256 * np.arange(len(planes))[:, None]
    counts = np.bincount(symbols.ravel())
    shares = counts[counts > 0] / planes.shape[1]
    return float(-(shares * np.log2(shares)).sum())
