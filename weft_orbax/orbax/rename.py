"""Making Orbax's commit durable. Stock Orbax syncs neither its small files nor its rename."""

import os

import orbax.checkpoint as ocp

from weft_orbax.core import names
from weft_orbax.errors import storage_errors
from weft_orbax.storage import open_folder


class SyncedRename(ocp.path.atomicity.AtomicRenameTemporaryPath):
    """For `CheckpointManagerOptions(temporary_path_class=...)`, on local paths.

    A step is then durable under its final name before the save ends, and before older steps go.
    """

    async def finalize(self) -> None:
        with storage_errors(f"saving {self.get_final()}"):
            _sync_tree(str(self.get()))
            await super().finalize()
            final = open_folder(self.get_final())
            _sync_tree(final.path)
            if parent := final.parent():
                parent.sync()


def _sync_tree(path: str) -> None:
    top = open_folder(path)
    for folder, files in [] if top.remote else top.walk():
        for file in files:
            if file != names.ROOT and not names.save_of(file):
                with open(f"{folder.path}/{file}", "rb") as opened:
                    os.fsync(opened.fileno())
        folder.sync()
