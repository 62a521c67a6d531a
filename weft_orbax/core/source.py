"""What the adapters read from: a checkpoint in our format or another, or a mapped view of one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from weft_orbax.core.dtypes import bits
from weft_orbax.core.geometry import Box, Index
from weft_orbax.core.leaves import ArrayInfo, Leaf
from weft_orbax.core.stats import Meter
from weft_orbax.errors import MismatchError

Cast = Callable[[np.ndarray], np.ndarray]


class Request:
    """Asks for a box of a stored array to be put in `out`.

    `out` has the box's shape and any strides. Only the size of its dtype matters: it gets the
    stored bits, or those that `cast` makes of them.
    """

    __slots__ = ("array", "box", "cast", "out")

    def __init__(self, array: ArrayInfo, box: Box, out: np.ndarray, cast: Cast | None = None):
        self.array = array
        self.box = box
        self.out = bits(out)
        self.cast = cast

    def put(self, where: Index, block: np.ndarray) -> None:
        """Delivers stored elements, viewed as by `dtypes.bits`, to `out[where]`."""
        self.out[where] = bits(self.cast(block)) if self.cast else block


class Source(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def leaves(self) -> Sequence[Leaf]: ...

    @property
    def metadata(self) -> Any:
        """The custom metadata that was saved with the tree."""

    @property
    def fingerprint(self) -> str | None: ...

    @property
    def identity(self) -> str:
        """Equal in two processes only if they have opened the same save."""

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        """Fills every request, or raises. Their arrays are from `leaves`."""

    def verify(self, meter: Meter, data: bool = True) -> dict[Leaf, str]:
        """What is wrong with each damaged leaf. Without `data`, only the structure is checked."""


def check_fingerprint(source: Source, expected: str | None) -> None:
    if expected is not None and source.fingerprint != expected:
        raise MismatchError(
            f"{source.path}: saved with fingerprint {source.fingerprint!r}, expected {expected!r}; "
            "restore without the fingerprint option if this is the checkpoint you mean"
        )
