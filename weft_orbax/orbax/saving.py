"""A save of JAX leaves by one process or many. Every Orbax route ends here."""

import asyncio
import concurrent.futures
import contextlib
import enum
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp

from weft_orbax.core import casts, dtypes, geometry, leaves, placement, tree, workers
from weft_orbax.core.commit import Destination, Receipt, commit
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.options import Options
from weft_orbax.core.placement import Placement
from weft_orbax.core.plan import make_plan
from weft_orbax.core.stats import Meter
from weft_orbax.core.tree import Path
from weft_orbax.core.write import Shard, Sliceable, Writer
from weft_orbax.errors import (
    AbortedError,
    CorruptError,
    MismatchError,
    StorageError,
    UnsupportedError,
    WeftError,
    located,
)
from weft_orbax.orbax import shardings, snapshot, trees
from weft_orbax.orbax.group import Group
from weft_orbax.storage import PathLike

_CANCELLED = (asyncio.CancelledError, concurrent.futures.CancelledError)


def final_path(path: PathLike) -> str:
    """Where Orbax's temporary directory will be once it has been renamed."""
    return "/".join(part.split(ocp.utils.TMP_DIR_SUFFIX)[0] for part in str(path).split("/"))


def wait_for_directory() -> None:
    """For a refused save. Orbax goes on making its directory, and a retry would race with it."""
    # The wait is bounded, since Orbax gives no signal if it couldn't make the directory.
    with contextlib.suppress(Exception):
        ocp.future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0), timeout_secs=5).result()


def _refuse_rename(to: Destination) -> None:
    """Orbax would fail at it only after the upload, saying that a key doesn't exist."""
    if to.final.path.startswith("s3://") and to.folder != to.final:
        raise UnsupportedError(
            f"{to.final.path}: Orbax can't commit by renaming on S3; give it atomicity_options="
            "ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)"
        )


class Save:
    """Making one takes the snapshot. `run` or `start` then writes it."""

    def __init__(
        self,
        directory: PathLike,
        items: Sequence[tuple[Path, Any, Any]],
        options: Options,
        hosts: Any,
        metadata: Any = None,
    ) -> None:
        """`items` are (path, leaf, SaveArgs or None). `hosts` is a MultiprocessingOptions."""
        self._meter = Meter(options.progress)
        self.stats = self._meter.stats
        self._committing = False
        self._future: Any = None
        self._group = group = Group("save", final_path(directory), hosts, options.timeout)
        with group.sharing_failure():
            with self._meter.phase("plan"):
                self.to = Destination(directory, options, final_path(directory))
                _refuse_rename(self.to)
                with located(self.to.final.path):
                    described = [_describe(*item, group) for item in items]
                placed = [(leaf, held) for leaf, held, _ in described]
                self._plan = make_plan(placed, group.size, options, self.to.final.path, metadata)
            with self._meter.phase("snapshot"):
                self._casts: dict[int, np.dtype] = {}
                self._snapshot = snapshot.Snapshot(*self._own(described), options.snapshot_bytes)
            if group.size > 1:
                save = group.agree("plan", self._plan.digest(), str, self._same_plan)
                self._plan = self._plan.with_id(save)

    def _same_plan(self, digests: list[str]) -> str:
        for process, digest in zip(self._group.members, digests):
            if digest != digests[0]:
                raise MismatchError(
                    f"{self.to.final.path}: process {process} is saving other arrays than process "
                    f"{self._group.members[0]}; names, dtypes, shapes and shardings must agree"
                )
        return self._plan.root.save

    def _own(
        self, described: list[tuple[Leaf, Placement | None, Any]]
    ) -> tuple[list[Shard], list[Shard]]:
        """The shards that this process writes: views that are safe, and those that aren't."""
        views, loose = [], []
        rank = self._group.rank
        for position, (leaf, _, data) in enumerate(described):
            if not isinstance(leaf, ArrayInfo):
                continue
            if dtypes.name_of(data.dtype, "") != leaf.dtype:
                self._casts[position] = dtypes.numpy_dtype(leaf.dtype, "")
            if isinstance(data, np.ndarray):
                if self._plan.tiles(position, box := geometry.whole(leaf.shape), rank):
                    loose.append(Shard(position, box, data))
                continue
            boxes = shardings.local_boxes(data.sharding, leaf.shape)
            for box, shard in {boxes[s.device]: s for s in data.addressable_shards}.items():
                if self._plan.tiles(position, box, rank):
                    if snapshot.is_host(shard.device):
                        views.append(Shard(position, box, np.asarray(shard.data)))
                    else:
                        loose.append(Shard(position, box, shard.data))
        return views, loose

    def run(self) -> None:
        """Writes and commits. If any process fails, all raise, and there is no checkpoint."""
        group, receipt, writer = self._group, None, None
        try:
            with group.sharing_failure(), workers.quick_switching:
                writer = Writer(self.to, self._plan, group.rank, self._meter, group.check)
                # A failed writer removes every process's files, so the cause goes out first.
                with writer, group.sharing_failure():
                    for stage in self._snapshot.stages():
                        writer.write(self._taken(stage))
                    receipt = writer.finish()
                group.agree("commit", receipt, Receipt, self._commit)
        except BaseException as failure:
            # Orbax keeps the failure, and so every frame that it passed through.
            writer = None
            _forget_locals(failure)
            if receipt and group.rank == 0 and not self._committing:
                self.to.discard(self._plan.root.save)
            # Orbax would take a cancellation for success, and commit the step.
            if isinstance(failure, _CANCELLED):
                raise AbortedError(f"{self.to.final.path}: the save was cancelled") from failure
            if isinstance(failure, StorageError | CorruptError | AbortedError):
                group.raise_earlier_failure()
            raise
        finally:
            self._snapshot.drop()

    def _commit(self, receipts: list[Receipt]) -> str:
        self._committing = True
        commit(self.to, self._plan, receipts, self._meter)
        return ""

    def _taken(self, stage: list[Shard]) -> Iterator[Shard]:
        """Hands the shards over, so that each is freed as soon as it is written."""
        stage.reverse()
        while stage:
            shard = stage.pop()
            dtype = self._casts.get(shard.leaf)
            yield shard if dtype is None else shard._replace(data=_Cast(shard.data, dtype))

    def start(self) -> "Save":
        """Runs in the background, once Orbax has made the directory. This is then its future."""

        async def write() -> None:
            self.run()

        self._future = ocp.future.CommitFutureAwaitingContractedSignals(write(), name="weft")
        self.wait_for_release(self._future)
        return self

    @property
    def released(self) -> bool:
        """Whether the user may change the state."""
        return self._snapshot.released.is_set()

    def wait_for_release(self, future: Any) -> None:
        """Returns when the user may change the state, or when the save has ended."""
        with self._meter.phase("snapshot"):
            while not self._snapshot.released.wait(0.05):
                try:
                    future.result(timeout=0.001)
                except BaseException as failure:
                    # The poll's timeout is new each time. One that the future ended with repeats.
                    if isinstance(failure, TimeoutError) and not hasattr(failure, "weft_seen"):
                        vars(failure)["weft_seen"] = True
                        continue
                    self._group.stop(f"{type(failure).__name__}: {failure}")
                    if isinstance(failure, KeyboardInterrupt):
                        raise
                return

    def result(self, timeout: float | None = None) -> None:
        with self._group.sharing_failure():
            try:
                self._future.result(timeout=timeout)
            except _CANCELLED as cause:
                raise AbortedError(f"{self.to.final.path}: the save was cancelled") from cause

    def cancel(self) -> None:
        self._group.stop("the save was cancelled")


def _forget_locals(failure: BaseException | None) -> None:
    """Frees what the finished frames of a failure hold. Its traceback still prints."""
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__cause__


class _Cast:
    def __init__(self, data: Sliceable, dtype: np.dtype) -> None:
        self._data = data
        self._dtype = dtype

    def __getitem__(self, where: Any) -> np.ndarray:
        return casts.convert(self._data[where], self._dtype)


def _describe(path: Path, leaf: Any, args: Any, group: Group) -> tuple[Leaf, Placement | None, Any]:
    """What the root says of a leaf, who holds its shards, and its data."""
    info: Leaf
    held = None
    if isinstance(leaf, jax.Array):
        try:
            info, held, data = _describe_array(path, leaf, group)
        except WeftError:
            with located(tree.dotted(path)):
                raise
    elif trees.is_empty(leaf):
        plain = type(leaf) in (dict, list, tuple)
        return Value(path, leaf if plain else {} if hasattr(leaf, "keys") else None), None, None
    else:
        info, data = leaves.host_leaf(
            path,
            leaf.value
            if isinstance(leaf, enum.Enum) and isinstance(leaf, int | float | str)
            else leaf,
        )
        if isinstance(info, ArrayInfo):
            # Not spread over the processes: if theirs differ, that would save a mix of them.
            held = placement.on_first(info.shape)
    if args is not None and not isinstance(args, ocp.SaveArgs):
        raise UnsupportedError(f"{info.name}: its save args are {args!r}, not a SaveArgs")
    if args is not None and args.dtype is not None:
        dtype = dtypes.name_of_asked(args.dtype, info.name)
        if isinstance(info, ArrayInfo) and not info.prng:
            info = msgspec.structs.replace(info, dtype=dtype)
        elif isinstance(leaf, int | float | complex):
            cast = casts.convert(np.asarray(leaf), dtypes.numpy_dtype(dtype, info.name))
            info = Value(path, cast.item())
        else:
            raise UnsupportedError(f"{info.name}: SaveArgs can't cast this leaf to {dtype}")
    return info, held, data


def _describe_array(path: Path, array: jax.Array, group: Group) -> tuple[ArrayInfo, Placement, Any]:
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        raise UnsupportedError("the array has no data: it was donated or deleted, or is traced")
    saved, prng = shardings.describe(array.sharding), None
    if not isinstance(array.dtype, np.dtype):
        prng, array = str(jax.random.key_impl(array)), jax.random.key_data(array)
    if group.size > 1 and array.is_fully_addressable:
        raise UnsupportedError(
            "the array is local to each process, and their values may differ; give it a sharding "
            "over all their devices, or pass it as a NumPy array if it is the same everywhere"
        )
    info = ArrayInfo(path, dtypes.name_of(array.dtype, "dtype"), array.shape, "jax", saved, prng)
    return info, shardings.place(array.sharding, array.shape, group.members), array


def tree_items(state: Any, save_args: Any, where: PathLike) -> list[tuple[Path, Any, Any]]:
    """A tree and its SaveArgs, as `Save` takes them."""
    with located(final_path(where)):
        if state is None:
            raise UnsupportedError("there is nothing to save: the item is None")
        paths, values, _ = trees.flatten(state)
        return list(zip(paths, values, trees.args_for(paths, save_args, "save_args")))
