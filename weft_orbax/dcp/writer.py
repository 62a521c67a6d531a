"""The storage writer."""

import dataclasses
import io
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import (
    DefaultSavePlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageWriter,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from weft_orbax.core import marker
from weft_orbax.core.commit import Destination, Receipt, commit
from weft_orbax.core.leaves import ArrayInfo, Leaf, Sharding, Value
from weft_orbax.core.options import Options
from weft_orbax.core.placement import Placement
from weft_orbax.core.plan import Plan, make_plan
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.core.write import Shard, Writer
from weft_orbax.dcp import outline, pickles, tensors
from weft_orbax.dcp.addressed import Addressed
from weft_orbax.dcp.outline import Outline
from weft_orbax.dcp.shardings import sharding_of
from weft_orbax.errors import MismatchError, UnsupportedError
from weft_orbax.storage import PathLike


@dataclasses.dataclass
class _Contents:
    """What a rank learns only from the objects themselves."""

    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    shardings: dict[str, Sharding] = dataclasses.field(default_factory=dict)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)


class _Report(NamedTuple):
    receipt: Receipt
    contents: _Contents
    stats: Stats


class _Pending(NamedTuple):
    to: Destination
    outline: Outline
    plan: Plan
    meter: Meter


class WeftStorageWriter(Addressed, StorageWriter):
    """Saves to `path`, or to the `checkpoint_id` of each save. See docs/pytorch.md."""

    def __init__(
        self, path: PathLike | None = None, *, overwrite: bool = True, **options: Any
    ) -> None:
        self.path = path
        self.overwrite = overwrite
        self.options = Options.of(options)
        self.stats = Stats()
        """Of this rank's last save."""
        self._rank = 0
        self._is_coordinator = True
        self._pending: _Pending | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pending": None}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._is_coordinator, self._rank = is_coordinator, kwargs.get("rank", 0)
        others = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if others and not kwargs.get("use_collectives", True):
            raise UnsupportedError(
                f"{self.path}: use_collectives=False leaves no rank able to tell that the "
                "checkpoint is whole; drop it, and use plan caching to cut the planning cost"
            )

    def _destination(self) -> Destination:
        if self.path is None:
            raise UnsupportedError("give WeftStorageWriter a path, or the save a checkpoint_id")
        return Destination(self.path, self.options)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # Refusing any later would leave a caching planner with a plan that no rank received.
        to = self._destination()
        if self._is_coordinator and not self.overwrite:
            advice = "pass overwrite=True to replace it"
            to.refuse_overwrite(advice)
            marker.refuse_stock(to.folder, advice)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return outline.attach(plans, str(self.path))

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        agreed, to = plan.storage_data, self._destination()
        if not isinstance(agreed, Outline):
            raise UnsupportedError(
                f"{to.final.path}: the planner cached this plan for another storage writer; "
                "use one kind of writer with enable_plan_caching"
            )
        save, meter = agreed.next_save(), Meter(self.options.progress)
        self.stats = meter.stats
        with meter.phase("plan"):
            contents, shards = _resolve(plan.items, planner, agreed, to.final.path)
            own = _plan(agreed, contents, to).with_id(save)
        with Writer(to, own, self._rank, meter) as writer:
            writer.write(shards)
            receipt = writer.finish()
        self._pending = _Pending(to, agreed, own, meter) if self._is_coordinator else None

        report = _Report(receipt, contents, meter.stats)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), meter.stats.written_bytes, report)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        assert self._pending
        (to, agreed, plan, meter), self._pending = self._pending, None
        reports: list[_Report] = [result.storage_data for (result,) in results]
        try:
            if stale := agreed.entries.keys() ^ metadata.state_dict_metadata.keys():
                raise MismatchError(
                    f"{to.final.path}: {min(stale)}: the planner's cached plan is out of date"
                )
            if len(reports) > 1:
                with meter.phase("plan"):
                    plan = _plan(agreed, _merge(reports, to.final.path), to).with_id(plan.root.save)
        except BaseException:
            to.discard(plan.root.save)
            raise
        commit(to, plan, [report.receipt for report in reports], meter)
        # Trainers take the marker to mean that the step is whole, so it follows the root.
        marker.write(to.folder)
        metadata.storage_data = [report.stats for report in reports]


def _resolve(
    items: list[WriteItem], planner: SavePlanner, agreed: Outline, path: str
) -> tuple[_Contents, list[Shard]]:
    positions = {name: position for position, name in enumerate(agreed.entries)}
    state = getattr(planner, "state_dict", {})
    contents, shards = _Contents(), []
    for item in items:
        name = item.index.fqn
        where = f"{path}: {name}"
        if item.tensor_data is None:
            contents.values[name] = _value(item, planner, where)
            continue
        tensor, chunk = planner.resolve_data(item), item.tensor_data.chunk
        if not isinstance(tensor, torch.Tensor) or tensor.shape != chunk.sizes:
            raise MismatchError(f"{where}: the planner gave no tensor of {list(chunk.sizes)}")
        _note_dtype(contents, name, tensors.dtype_name(tensor, where), path)
        if not any(chunk.offsets) and (sharding := sharding_of(state.get(name))):
            contents.shardings[name] = sharding
        data = tensors.view(tensor) if tensors.is_viewable(tensor) else tensors.Blocks(tensor)
        shards.append(Shard(positions[name], tensors.box_at(chunk.offsets, chunk.sizes), data))
    return contents, shards


def _value(item: WriteItem, planner: SavePlanner, where: str) -> Any:
    if isinstance(planner, DefaultSavePlanner) and all(
        getattr(type(planner), method) is getattr(DefaultSavePlanner, method)
        for method in ("resolve_data", "transform_object")
    ):
        value = planner.lookup_object(item.index)
        if pickles.is_plain(value):
            return value
    blob = planner.resolve_data(item)
    if not isinstance(blob, io.BytesIO):
        raise MismatchError(f"{where}: the planner gave no bytes")
    return pickles.value_of(blob.getvalue())


def _note_dtype(contents: _Contents, name: str, dtype: str, path: str) -> None:
    if (first := contents.dtypes.setdefault(name, dtype)) != dtype:
        raise MismatchError(f"{path}: {name}: one shard is {first}, and another is {dtype}")


def _merge(reports: list[_Report], path: str) -> _Contents:
    merged = _Contents()
    for _, contents, _ in reports:
        merged.shardings |= contents.shardings
        merged.values |= contents.values
        for name, dtype in contents.dtypes.items():
            _note_dtype(merged, name, dtype, path)
    return merged


def _plan(agreed: Outline, contents: _Contents, to: Destination) -> Plan:
    """A leaf that isn't in `contents` only keeps its position, which is all that a rank needs."""
    leaves: list[tuple[Leaf, Placement | None]] = []
    for name, (keys, shape, placement) in agreed.entries.items():
        path = outline.path_of(keys)
        if shape is not None and name in contents.dtypes:
            dtype, sharding = contents.dtypes[name], contents.shardings.get(name)
            leaves.append((ArrayInfo(path, dtype, shape, "torch", sharding), placement))
        else:
            leaves.append((Value(path, contents.values.get(name)), None))
    return make_plan(leaves, agreed.ranks, to.options, to.final.path)
