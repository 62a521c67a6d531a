"""Finding the tiles that other processes have stored, at a cost that doesn't grow with the store.

A writer files its table under a few hooks: those of its tile ids that are smallest, weighted by
size. Two sets of tiles that have much in common are nearly sure to have a hook in common. Nothing
here is trusted. A lost or wrong hint costs only sharing, since tiles are verified before reuse.
"""

import contextlib
import heapq
from collections.abc import Iterable, Mapping

from weft_orbax.core import envelope, workers
from weft_orbax.core.index import Table
from weft_orbax.core.store.layout import StoreFolders, Tiles, stems
from weft_orbax.errors import WeftError

_HOOKS = 32


def hooks_of(sizes: Mapping[bytes, int]) -> list[str]:
    """The hooks for tiles with these ids and sizes."""
    chosen = heapq.nsmallest(_HOOKS, sizes, key=lambda id_: int.from_bytes(id_[:8]) / sizes[id_])
    return [id_[:16].hex() for id_ in chosen]


def point(store: StoreFolders, writers: Mapping[str, str | None]) -> None:
    """Makes each hook lead to its writer's table, or nowhere."""

    def set_hint(hook: str) -> None:
        if writer := writers[hook]:
            store.index.replace(f"{hook}.hint", f"{writer}.tiles".encode(), durable=False)
        else:
            store.index.delete(f"{hook}.hint")

    workers.request_each(store.index, set_hint, writers)


def follow(store: StoreFolders, hooks: Iterable[str]) -> list[tuple[Tiles, Table]]:
    """The tables that the hooks lead to."""

    def hint(hook: str) -> str:
        with contextlib.suppress(OSError):
            return store.index.read(f"{hook}.hint", 64).decode("latin-1")
        return ""

    def table(writer: str) -> tuple[Tiles, Table] | None:
        with contextlib.suppress(OSError, WeftError):
            if tiles := envelope.load(store.index, f"{writer}.tiles", Tiles):
                return tiles, Table(tiles.part, writer)
        return None

    writers = dict.fromkeys(stems(workers.request_each(store.index, hint, hooks), "tiles"))
    return [found for found in workers.request_each(store.index, table, writers) if found]
