"""WeftCheckpointer: one checkpoint at a path, with no manager."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from weft_orbax.core import names, steps
from weft_orbax.core.outline import FILE as OUTLINE_FILE
from weft_orbax.core.stats import Stats
from weft_orbax.errors import ExistsError, UnsupportedError, storage_errors
from weft_orbax.orbax import outline, stock
from weft_orbax.orbax.group import Group
from weft_orbax.orbax.handler import WeftCheckpointHandler, WeftRestore, WeftSave
from weft_orbax.orbax.rename import SyncedRename

_STEP_FILES = {steps.STEP_FILE, steps.COMMIT_FILE}


class WeftCheckpointer:
    """Stands in for StandardCheckpointer and PyTreeCheckpointer.

    `save` returns once the state has been snapshotted, as StandardCheckpointer's does. Call
    `wait_until_finished`, or use a `with` block, before anything else reads the directory.
    """

    def __init__(
        self, *, async_options: Any = None, multiprocessing_options: Any = None, **options: Any
    ) -> None:
        self.handler = WeftCheckpointHandler(
            multiprocessing_options=multiprocessing_options, **options
        )
        self._async_options = async_options or ocp.options.AsyncOptions()
        self._orbax: dict[bool, Any] = {}
        self._overwrite: concurrent.futures.Future | None = None

    @property
    def stats(self) -> Stats:
        return self.handler.stats

    def _path(self, directory: epath.PathLike) -> epath.Path:
        return epath.Path(self.handler.options.folder(directory).path)

    def _taken(self, path: epath.Path) -> bool:
        # On a bucket, epath answers from cached listings, which lack what others have written.
        folder = self.handler.options.folder(path)
        with storage_errors(f"saving {path}"):
            return any(folder.list()) if folder.remote else path.exists()

    def _checkpointer(self, directory: epath.Path) -> Any:
        remote = self.handler.options.folder(directory).remote
        if remote not in self._orbax:
            commit = ocp.path.atomicity.CommitFileTemporaryPath if remote else SyncedRename
            self._orbax[remote] = ocp.AsyncCheckpointer(
                self.handler,
                async_options=self._async_options,
                multiprocessing_options=self.handler.hosts,
                temporary_path_class=commit,
            )
        return self._orbax[remote]

    def save(
        self,
        directory: epath.PathLike,
        state: Any = None,
        save_args: Any = None,
        *,
        item: Any = None,
        args: Any = None,
        force: bool = False,
        custom_metadata: Any = None,
    ) -> None:
        """With `force`, the checkpoint at `directory` stays whole until the new one is."""
        self.wait_until_finished()
        path, options = self._path(directory), self.handler.options
        state = item if state is None else state
        if args is None and isinstance(state, ocp.args.CheckpointArgs):
            state, args = None, state
        if args is None:
            args = WeftSave(state, save_args, custom_metadata)
        else:
            _refuse_beside_args(path, {"state": state, "save_args": save_args})
        # One process looks, so that all take the same way.
        group = Group("look", str(path), self.handler.hosts, options.timeout)
        with group.sharing_failure():
            taken = group.agree("taken", "", str, lambda _: "yes" if self._taken(path) else "")
        if not taken:
            self._checkpointer(path).save(path, args=args, custom_metadata=custom_metadata)
        elif not force:
            raise ExistsError(f"Destination {path} already exists; pass force=True to replace it")
        else:
            self._replace(path, args, custom_metadata, group)

    def _replace(self, path: epath.Path, args: Any, custom_metadata: Any, group: Group) -> None:
        """Commits in place, where Orbax would delete the destination first."""
        with group.sharing_failure():
            folder = self.handler.options.folder(path)
            # A root outranks stock's files, and ours must be the only tree that is left.
            was_stock = stock.is_stock(path, self.handler.options)
            files, folders = folder.list()
            # A manager would go on restoring the items of a step, if they were left.
            of_items = steps.STEP_FILE in files and names.ROOT not in files
            outlines = [file for file in files if file == OUTLINE_FILE]
            stale = [*files, *folders] if was_stock or of_items else outlines
        save = self.handler.begin(path, args)

        def finish(_: object) -> str:
            with storage_errors(f"saving {path}"):
                for entry in (path / name for name in set(stale) - _STEP_FILES - {names.ROOT}):
                    entry.rmtree() if entry.is_dir() else entry.unlink()
                outline.write(folder)
                store = ocp.metadata.metadata_store(enable_write=True, blocking_write=True)
                store.update(
                    path / steps.STEP_FILE,
                    item_handlers=self.handler.typestr(),
                    custom_metadata=custom_metadata,
                    commit_timestamp_nsecs=time.time_ns(),
                )
                folder.replace(steps.COMMIT_FILE, b"")
            if self._async_options.post_finalization_callback:
                self._async_options.post_finalization_callback()
            return ""

        def run() -> None:
            with group.sharing_failure():
                save.run()
                group.agree("finish", "", str, finish)

        self._overwrite = in_background(run)
        save.wait_for_release(self._overwrite)

    def restore(
        self,
        directory: epath.PathLike,
        target: Any = None,
        restore_args: Any = None,
        *,
        item: Any = None,
        args: Any = None,
        **fields: Any,
    ) -> Any:
        """`fields` are those of WeftRestore, or PyTreeRestore's `transforms`."""
        self.wait_until_finished()
        target = item if target is None else target
        if args is None and isinstance(target, ocp.args.CheckpointArgs):
            target, args = None, target
        if args is None:
            kind = ocp.args.PyTreeRestore if "transforms" in fields else WeftRestore
            args = kind(target, restore_args, **fields)
        else:
            given = {"target": target, "restore_args": restore_args, **fields}
            _refuse_beside_args(directory, given)
        # Straight to the handler: a root is proof of a commit, whichever adapter wrote it.
        return self.handler.restore(self._path(directory), args)

    def metadata(self, directory: epath.PathLike) -> Any:
        """A StepMetadata, whose `item_metadata` is the tree's."""
        self.wait_until_finished()
        path = self._path(directory)
        item = self.handler.metadata(path)
        try:
            step = ocp.metadata.get_step_metadata(path)
        except (ValueError, FileNotFoundError, NotADirectoryError):
            step = ocp.metadata.StepMetadata()
        step.item_metadata = item
        return step

    def check_for_errors(self) -> None:
        if self._overwrite and self._overwrite.done():
            self.wait_until_finished()
        for checkpointer in self._orbax.values():
            checkpointer.check_for_errors()

    def wait_until_finished(self) -> None:
        if self._overwrite:
            concurrent.futures.wait([self._overwrite])
            overwrite, self._overwrite = self._overwrite, None
            overwrite.result()
        for checkpointer in self._orbax.values():
            checkpointer.wait_until_finished()

    def close(self) -> None:
        self.wait_until_finished()
        while self._orbax:
            self._orbax.popitem()[1].close()
        self.handler.close()

    def __enter__(self) -> "WeftCheckpointer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _refuse_beside_args(directory: epath.PathLike, given: dict[str, Any]) -> None:
    if ignored := [name for name, value in given.items() if value is not None]:
        raise UnsupportedError(
            f"{directory}: {', '.join(ignored)} can't be given beside args; set it in the args"
        )


def in_background(work: Callable[[], None]) -> concurrent.futures.Future:
    future: concurrent.futures.Future = concurrent.futures.Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as failure:
            future.set_exception(failure)

    threading.Thread(target=run, name="weft").start()
    return future
