"""The storage reader."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, ReadItem, StorageReader
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from weft_orbax.core import matching
from weft_orbax.core.leaves import ArrayInfo, Leaf, describe
from weft_orbax.core.mapping import Mapping
from weft_orbax.core.matching import Matcher
from weft_orbax.core.options import Options
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.dcp import catalog, fill, replicas, scalars, tensors
from weft_orbax.dcp.addressed import Addressed
from weft_orbax.dcp.fill import Target
from weft_orbax.errors import AbortedError, MismatchError, UnsupportedError, WeftError
from weft_orbax.storage import PathLike


class _Opened(NamedTuple):
    source: Source
    leaves: list[Leaf]
    matcher: Matcher


class _Rank(NamedTuple):
    """What each rank tells the coordinator."""

    identity: str
    in_group: tuple[int, int] | None
    """Its rank in the group that spreads replicas, and that group's size."""


class WeftStorageReader(Addressed, StorageReader):
    """Loads our checkpoints, stock DCP's and safetensors. See docs/pytorch.md."""

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        mapping: Mapping | None = None,
        partial: bool = False,
        allow_pickle: bool = False,
        spread_replicas: bool | dist.ProcessGroup = False,
        **options: Any,
    ) -> None:
        if not isinstance(spread_replicas, bool | dist.ProcessGroup):
            raise UnsupportedError("spread_replicas must be True, False or a process group")
        self.path = path
        self.mapping = mapping
        self.partial = partial
        self.allow_pickle = allow_pickle
        self.spread_replicas = spread_replicas
        self.options = Options.of(options)
        self.stats = Stats()
        """Of this rank's last load."""
        self._state: _Opened | WeftError = UnsupportedError("call read_metadata first")

    @property
    def _opened(self) -> _Opened:
        if isinstance(self._state, WeftError):
            raise self._state
        return self._state

    @property
    def _group(self) -> dist.ProcessGroup | None:
        if isinstance(self.spread_replicas, dist.ProcessGroup):
            return self.spread_replicas
        return dist.group.WORLD if self.spread_replicas else None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # DCP swallows an error from here, asks again with a rank, and if that fails too reports
        # "metadata is None". Letting it pass gets the real error out of the next step.
        if "rank" in kwargs and isinstance(self._state, WeftError):
            return Metadata({}, planner_data={})
        try:
            if self.path is None:
                raise UnsupportedError("give WeftStorageReader a path, or the load a checkpoint_id")
            source = catalog.open_view(self.path, self.options, self.mapping, self.allow_pickle)
        except WeftError as error:
            self._state = error
            raise
        leaves = catalog.leaves_of(source)
        self._state = _Opened(source, leaves, Matcher(leaves, source.path))
        return catalog.metadata_of(leaves)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(self._state, WeftError):
            raise self._state

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        group = self._group
        in_group = None if group is None else (dist.get_rank(group), dist.get_world_size(group))
        return dataclasses.replace(plan, storage_data=_Rank(self._opened.source.identity, in_group))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        source, leaves, _ = self._opened
        if len({plan.storage_data.identity for plan in plans}) > 1:
            raise AbortedError(
                f"{source.path}: the ranks opened different checkpoints; their paths differ, or it "
                "was replaced as they opened it"
            )
        if self.mapping is not None and not self.partial:
            _refuse_unused(leaves, plans, source.path)
        duties = self._duties(plans)
        return [dataclasses.replace(plan, storage_data=own) for plan, own in zip(plans, duties)]

    def _duties(self, plans: list[LoadPlan]) -> Sequence[replicas.Duties | None]:
        source, leaves, _ = self._opened
        members = [plan.storage_data.in_group for plan in plans]
        if len(plans) == 1 or not any(members):
            return [None] * len(plans)
        if members != [(rank, len(plans)) for rank in range(len(plans))]:
            raise UnsupportedError(
                f"{source.path}: spread_replicas must be the process group that the load uses, "
                "on every rank"
            )
        wanted = [
            [
                (item.storage_index.fqn, tensors.box_at(item.storage_offsets, item.lengths))
                for item in plan.items
                if item.type == LoadItemType.TENSOR and all(item.lengths)
            ]
            for plan in plans
        ]
        itemsizes = {leaf.name: leaf.itemsize for leaf in leaves if isinstance(leaf, ArrayInfo)}
        return replicas.assign(wanted, itemsizes)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        source, group, duties = self._opened.source, self._group, plan.storage_data
        meter = Meter(self.options.progress)
        self.stats = meter.stats
        values = scalars.Values(source.path, planner, self.allow_pickle)
        if duties is None or group is None:
            items, targets = self._resolve(plan.items, planner, values)
            fill.fill(source, targets + values.targets, self.options, meter)
        else:
            with replicas.in_step(group, source.path):
                items, targets = self._resolve(plan.items, planner, values)
                own, shared = replicas.split(targets, duties, dist.get_rank(group))
                for array, _, tensor in shared.values():
                    fill.cast_for(array, tensor, source.path)
                fill.fill(source, own + values.targets, self.options, meter)
            with meter.phase("spread"):
                size = fill.window_size(self.options)
                replicas.exchange(shared, duties, group, size, source.path)

        # Autograd can't see writes made through NumPy.
        torch.autograd.graph.increment_version([target.tensor for target in targets])
        for item, target in zip(items, targets):
            planner.commit_tensor(item, target.tensor)
        values.commit()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _resolve(
        self, wanted: list[ReadItem], planner: LoadPlanner, values: scalars.Values
    ) -> tuple[list[ReadItem], list[Target]]:
        """The items for boxes of arrays, and their targets. The other items go to `values`."""
        source, _, matcher = self._opened
        items, targets = [], []
        for item in wanted:
            leaf = matcher.get(item.storage_index.fqn)
            if item.type == LoadItemType.BYTE_IO:
                values.add(item, leaf)
                continue
            tensor = planner.resolve_tensor(item)
            if not isinstance(leaf, ArrayInfo) or tensor.shape != item.lengths:
                raise MismatchError(
                    f"{source.path}: {leaf.name}: saved as {leaf}, and the target for "
                    f"{list(item.lengths)} of it is {describe(tensor.dtype, tuple(tensor.shape))}"
                )
            items.append(item)
            targets.append(Target(leaf, tensors.box_at(item.storage_offsets, item.lengths), tensor))
        return items, targets


def _refuse_unused(leaves: list[Leaf], plans: list[LoadPlan], where: str) -> None:
    used = {item.storage_index.fqn for plan in plans for item in plan.items}
    unused = [
        f"{leaf.name}: saved as {leaf}, and not in the target"
        for leaf in leaves
        if leaf.name not in used
        and (leaf.nbytes if isinstance(leaf, ArrayInfo) else not matching.is_empty(leaf))
    ]
    matching.refuse(unused, where, "Pass partial=True to leave these out.")
