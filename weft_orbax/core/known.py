"""The tiles that this process has written or verified. They alone may be reused."""

import dataclasses
import threading
import weakref
from typing import NamedTuple

import numpy as np

from weft_orbax.core import names
from weft_orbax.core.geometry import Box
from weft_orbax.core.index import Stored
from weft_orbax.core.packs import PackFile
from weft_orbax.storage import Folder

_MOST_SIGHTINGS = 32
_MOST_TILES = 200_000

Place = tuple[str, str, Box]
"""An array's name and dtype, and a tile's box in it."""


class Base(NamedTuple):
    """A whole tile that a later delta could be made against."""

    stored: Stored
    sketch: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Sighting:
    """What this process knows to be good in one checkpoint."""

    checkpoint: Folder
    save: str
    packs: dict[str, PackFile] = dataclasses.field(default_factory=dict)
    tiles: dict[bytes, Stored] = dataclasses.field(default_factory=dict)
    bases: dict[Place, Base] = dataclasses.field(default_factory=dict)


_lock = threading.Lock()
_sightings: list[Sighting] = []  # Newest first.
_arrived: weakref.WeakSet[Sighting] = weakref.WeakSet()


def remember(sighting: Sighting) -> None:
    with _lock:
        older = [s for s in _sightings if s is not sighting]
        _sightings[:] = [sighting]
        room = _MOST_TILES
        for other in older[: _MOST_SIGHTINGS - 1]:
            if room > 0:
                _sightings.append(other)
            room -= len(other.tiles)


def forget(pack: str, among: list[Sighting] | None = None) -> None:
    """For a pack found damaged. Its version needn't have changed: bits rot in silence."""
    with _lock:
        for sighting in _sightings if among is None else among:
            if file := sighting.packs.get(pack):
                sighting.packs[pack] = file._replace(version=None)


def recall(remote: bool) -> list[Sighting]:
    """Local or remote sightings, newest first, without local ones whose checkpoint is gone."""
    with _lock:
        found = [s for s in _sightings if s.checkpoint.remote == remote]
    gone = set() if remote else {s for s in found if not _still_there(s)}
    with _lock:
        # One that was never there may be waiting for Orbax to rename its step into place.
        _sightings[:] = [s for s in _sightings if s not in gone or s not in _arrived]
        _arrived.update(s for s in found if s not in gone)
    return [s for s in found if s not in gone]


def _still_there(sighting: Sighting) -> bool:
    try:
        return sighting.checkpoint.stat(names.part_file(sighting.save, 0)) is not None
    except OSError:
        return False
