"""The one rule for restoring into another dtype."""

import logging
import warnings
from collections.abc import Iterable

import numpy as np

from weft_orbax.core import dtypes
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.source import Cast
from weft_orbax.errors import MismatchError

_log = logging.getLogger("weft_orbax")


def choose(array: ArrayInfo, target: str, where: str, explicit: bool = False) -> Cast | None:
    """How to turn the array's elements into `target`. None if they are that already.

    Floats are cast to other floats as asked. Any other cast must keep every value, unless the
    user named the dtype explicitly.
    """
    if array.dtype == target:
        return None
    where = f"{where}: {array.name}"
    old, new = dtypes.numpy_dtype(array.dtype, where), dtypes.numpy_dtype(target, where)
    trusted = explicit or _same_family(array.dtype, target)

    def cast(block: np.ndarray) -> np.ndarray:
        before = block.view(old)
        after = convert(before, new)
        if not trusted and not (kept := _kept(before, after)).all():
            raise MismatchError(
                f"{where}: saved as {array}, and the value {before[~kept].flat[0]} would change "
                f"as {target}; restore it as {array.dtype}, or ask for the dtype explicitly"
            )
        return after

    return cast


def log_narrowing(casts: Iterable[tuple[ArrayInfo, str]], where: str) -> None:
    """Logs one line if any of these (array, target dtype) pairs loses precision or range."""
    narrowed = [pair for pair in casts if _narrows(pair[0].dtype, pair[1])]
    if narrowed:
        array, target = narrowed[0]
        more = f", and {len(narrowed) - 1} more arrays" if len(narrowed) > 1 else ""
        _log.warning(
            "%s: narrowing %r from %s to %s%s", where, array.name, array.dtype, target, more
        )


def convert(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`astype`, also between the pairs of ml_dtypes types that have no direct cast."""
    with np.errstate(all="ignore"):
        if block.dtype.kind == "c" and dtype.kind not in "cb":
            with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
                return block.astype(dtype)
        if not np.can_cast(block.dtype, dtype, "unsafe"):
            block = block.astype(np.float32)
        return block.astype(dtype)


def _same_family(old: str, new: str) -> bool:
    return any(family in old and family in new for family in ("float", "complex"))


def _narrows(old: str, new: str) -> bool:
    if old == new or not _same_family(old, new):
        return False
    import ml_dtypes

    before, after = (ml_dtypes.finfo(dtypes.numpy_dtype(name, name)) for name in (old, new))
    return after.nmant < before.nmant or float(after.max) < float(before.max)


def _kept(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    # The round trip misses a wrapped sign, and the comparison as doubles misses low bits.
    wide = np.dtype(complex if "c" in (before.dtype.kind, after.dtype.kind) else float)
    a, b = convert(before, wide), convert(after, wide)
    return np.asarray((a == b) & (convert(after, before.dtype) == before) | (a != a) & (b != b))
