"""Deciding, from a small sample, whether a tile is worth storing as a delta."""

import functools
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
    fitting = [candidate for candidate in candidates if candidate.sketch.shape == own.shape]
    if not fitting:
        return None
    whole, *costs = _bits(np.array([own, *[own ^ candidate.sketch for candidate in fitting]]))
    return fitting[costs.index(min(costs))] if min(costs) < _WORTHWHILE * whole else None


def _bits(sketches: np.ndarray) -> list[float]:
    """The entropy of each sketch, with its planes coded apart."""
    count, width, words = sketches.shape
    symbols = sketches.reshape(-1, words) + np.arange(0, 256 * count * width, 256)[:, None]
    counts = np.bincount(symbols.ravel(), minlength=256 * count * width)
    return _bits_by_count(words)[counts].reshape(count, -1).sum(axis=1).tolist()


@functools.lru_cache
def _bits_by_count(words: int) -> np.ndarray:
    """What a symbol that occurs n times in `words` adds to their entropy."""
    counts = np.arange(words + 1)
    return counts * np.log2(words / np.maximum(counts, 1))
