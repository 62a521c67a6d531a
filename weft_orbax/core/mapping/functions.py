"""A rule's function, as a step on lazy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weft_orbax.core import dtypes
from weft_orbax.core.geometry import Shape
from weft_orbax.core.leaves import Value, describe
from weft_orbax.core.mapping import lazy
from weft_orbax.core.mapping.lazy import Lazy
from weft_orbax.errors import MismatchError


class LeafFunction:
    def __init__(self, function: Callable[[Any], Any], where: str) -> None:
        self._function = function
        self._where = where
        self._forms: dict[tuple[Shape, str], tuple[Shape, str]] = {}

    def __call__(self, leaf: Lazy | Value) -> Lazy | Value:
        if isinstance(leaf, Value):
            return Value(leaf.path, self._function(leaf.value))
        name = leaf.stored[0].name
        dtype = dtypes.numpy_dtype(leaf.dtype, name)
        # The view must know the result's shape and dtype before anything is read.
        if (leaf.shape, leaf.dtype) not in self._forms:
            with np.errstate(all="ignore"):
                trial = self._run(np.zeros(leaf.shape, dtype), name)
            self._forms[leaf.shape, leaf.dtype] = trial.shape, dtypes.name_of(trial.dtype, name)
        shape, result_dtype = self._forms[leaf.shape, leaf.dtype]

        def compute(block: np.ndarray) -> np.ndarray:
            result = self._run(block.view(dtype), name)
            if (result.shape, result.dtype.name) != (shape, result_dtype):
                raise MismatchError(
                    f"{self._where}: its function made {describe(result.dtype, result.shape)} of "
                    f"{name}, but {describe(result_dtype, shape)} of zeros like it"
                )
            return dtypes.bits(result)

        return lazy.computed(leaf, compute, shape, result_dtype)

    def _run(self, array: np.ndarray, name: str) -> np.ndarray:
        try:
            result = np.asarray(self._function(array))
        except Exception as error:
            error.add_note(f"{self._where}: in its function, on {name}")
            raise
        return result.astype(result.dtype.newbyteorder("="), copy=False)
