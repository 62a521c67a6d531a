"""Looking after the checkpoints under one directory."""

from typing import Any

from weft_orbax.core import copying, removal, usage
from weft_orbax.core.options import Options
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.core.store import layout
from weft_orbax.core.store.collect import Collected, collect
from weft_orbax.core.usage import CheckpointUsage, Usage
from weft_orbax.errors import NotFoundError, UnsupportedError, storage_errors
from weft_orbax.storage import Folder, PathLike

__all__ = ["CheckpointUsage", "Collected", "Store", "Usage"]


class Store:
    """The checkpoints under `root`: a store, a directory inside one, or a plain run directory.

    A `checkpoint` argument is a path under `root`, or one relative to it. It may name an Orbax
    step, which stands for all the step's items.
    """

    def __init__(self, root: PathLike, **options: Any) -> None:
        self._options = Options.of(options)
        self._root = self._options.folder(root)
        self.path = self._root.path

    def __repr__(self) -> str:
        return f"<Store {self.path!r}>"

    def checkpoints(self) -> list[str]:
        """The path of each finished checkpoint, with step 9 before step 10."""
        with storage_errors(f"listing {self.path}"):
            return [folder.path for folder in usage.find(self._existing_root())]

    def usage(self) -> Usage:
        """The space that the checkpoints take, together and each. Only manifests are read."""
        with storage_errors(f"measuring {self.path}"):
            return usage.measure(self._existing_root(), self._options)

    def copy(self, checkpoint: PathLike, destination: PathLike) -> Stats:
        """Makes a verified copy that shares nothing. It appears whole or not at all."""
        source, to = self._locate(checkpoint), self._options.folder(destination)
        meter = Meter(self._options.progress)
        with storage_errors(f"copying {source.path} to {to.path}"):
            copying.copy(source, to, self._options, meter)
        return meter.stats

    def remove(self, checkpoint: PathLike) -> Collected | None:
        """Deletes the checkpoint. In a store, gives the result of the collection that follows."""
        folder = self._locate(checkpoint)
        with storage_errors(f"removing {folder.path}"):
            store = layout.enclosing(folder)
            saves = removal.remove(folder)
            return collect(store, removed=saves) if store else None

    def gc(self, dry_run: bool = False, grace: float = layout.GRACE) -> Collected:
        """Frees the packs that no checkpoint in the whole store needs.

        A checkpoint counts as deleted once it has been missing for `grace` seconds. A save that
        makes no progress for that long may be aborted.
        """
        if not isinstance(grace, int | float) or not grace >= 0:
            raise UnsupportedError(f"{self.path}: grace must be 0 or more seconds, not {grace!r}")
        with storage_errors(f"collecting {self.path}"):
            store = layout.enclosing(self._root) or layout.existing(self._root)
            return collect(store, grace, dry_run)

    def _existing_root(self) -> Folder:
        if not self._root.remote and not self._root.stat("."):
            raise NotFoundError(f"{self.path}: no such directory")
        return self._root

    def _locate(self, checkpoint: PathLike) -> Folder:
        folder = self._options.folder(checkpoint)
        if not layout.under(folder, self._root) and not (
            folder.remote or str(checkpoint).startswith(("/", "~"))
        ):
            folder = self._options.folder(f"{self.path}/{checkpoint}")
        if not layout.under(folder, self._root):
            raise UnsupportedError(f"{folder.path}: not under {self.path}")
        return folder
