"""Real gloo ranks. Starting them is slow, so each launch makes several checks."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import weft_orbax as weft
from tests.dcp.support import assert_same, fails, load, randn, save, single_process, zeros_like
from tests.fixtures.processes import run_processes
from weft_orbax.dcp import WeftStager, WeftStorageReader, WeftStorageWriter, load_module


def network(mesh=None, seed=0):
    torch.manual_seed(seed)
    # The last layer's single row leaves some ranks an empty shard.
    model = nn.Sequential(nn.Linear(7, 16), nn.ReLU(), nn.Linear(16, 10), nn.Linear(10, 1))
    if mesh is not None and mesh.ndim == 2:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh["dp"]
    return model if mesh is None else fully_shard(model, mesh=mesh)


class Training:
    def __init__(self, mesh=None, seed=0):
        self.model = network(mesh, seed)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, foreach=False)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)

    def run(self, steps):
        for step in steps:
            self.model(randn(6, 7, seed=step)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
        return self

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "schedule": self.schedule.state_dict()}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.schedule.load_state_dict(state["schedule"])

    def gathered(self):
        state = tree_map_only(DTensor, DTensor.full_tensor, self.state_dict())
        return tree_map_only(torch.Tensor, lambda tensor: tensor.numpy().copy(), state)


def resumed(path, mesh=None):
    return load({"run": Training(mesh, seed=1)}, path)["run"]


def train_and_resume(mesh, path):
    """Gives the state as it was saved, having checked that training resumes from it exactly."""
    training = Training(mesh).run(range(2))
    save({"run": training}, path)
    saved = training.gathered()
    expected = training.run(range(2, 4)).gathered()
    np.testing.assert_equal(resumed(path, mesh).run(range(2, 4)).gathered(), expected)
    return saved


def sharded(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def on_four(rank, root):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    saved = train_and_resume(mesh, root / "tp")

    whole = {f"w{i}": randn(700, 900, seed=i) for i in range(3)}
    whole |= {"big": randn(2500, 1100, seed=3), "small": randn(3, seed=4), "n": torch.tensor(2.0)}
    save(whole | {"w0": sharded(whole["w0"], mesh, Shard(0), Shard(1))}, root / "replicas")

    def target():
        return zeros_like(whole) | {
            "w0": sharded(torch.zeros(700, 900), mesh, Replicate(), Shard(0)),
            "w1": torch.zeros(900, 700, dtype=torch.float64).t(),
        }

    read = {}
    for spread in (False, True):
        reader = WeftStorageReader(root / "replicas", spread_replicas=spread, memory_limit=32 << 20)
        dcp.load(found := target(), storage_reader=reader)
        assert_same(found | {"w0": found["w0"].full_tensor(), "w1": found["w1"].float()}, whole)
        read[spread] = reader.stats.read_bytes

    # Loads that only some ranks make.
    group = mesh["dp"].get_group()
    if rank == 3:
        reader = WeftStorageReader(root / "replicas", spread_replicas=True)
        dcp.load(found := zeros_like(whole), storage_reader=reader, no_dist=True)
        assert_same(found, whole)
    if rank in (1, 3):
        for spread in (False, group):
            reader = WeftStorageReader(root / "replicas", spread_replicas=spread)
            dcp.load(found := zeros_like(whole), storage_reader=reader, process_group=group)
            assert_same(found, whole)
        with fails(weft.UnsupportedError, "must be the process group that the load uses"):
            reader = WeftStorageReader(root / "replicas", spread_replicas=True)
            dcp.load(zeros_like(whole), storage_reader=reader, process_group=group)

    with fails(weft.MismatchError, "would change as int32"):
        load({"big": torch.zeros(2500, 1100).int()}, root / "replicas", spread_replicas=True)
    with fails(weft.MismatchError, "into different dtypes"):
        small = torch.zeros(3, dtype=torch.float64 if rank else torch.float32)
        load({"small": small}, root / "replicas", spread_replicas=True)
    return saved, read


class FailsOnRankOne(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item):
        if dist.get_rank() == 1:
            raise OSError("rank 1 broke")
        return super().resolve_data(write_item)


def on_two(rank, root):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    saved = train_and_resume(mesh, root / "fsdp")
    dcp.save({"run": resumed(root / "fsdp", mesh)}, checkpoint_id=root / "stock")
    tp_only = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    from_four = [resumed(root / "tp", each).gathered() for each in (mesh, tp_only)]

    with torch.device("meta"):
        model = network()
    fully_shard(model, mesh=mesh)
    load_module(model, WeftStorageReader(root / "fsdp"), prefix="run.model.")
    assert_same(model(randn(2, 7)), resumed(root / "fsdp", mesh).model(randn(2, 7)))
    bias = load({"run.model.0.bias": torch.empty(16, device="meta")}, root / "fsdp")
    np.testing.assert_array_equal(bias["run.model.0.bias"], saved["model"]["0.bias"])

    check_failures(rank, root / "failures", mesh)
    check_plan_caching(rank, root / "cached", mesh)
    check_async(root / "async", mesh)
    return saved, from_four


def check_failures(rank, path, mesh):
    old, new = ({"w": sharded(randn(2048, 1024, seed=i), mesh, Shard(0))} for i in range(2))
    save(old, path)
    with fails(OSError, "rank 1 broke"):
        save(new, path, FailsOnRankOne())
    with fails(weft.ExistsError, "overwrite=True"):
        save(new, path, overwrite=False)
    with pytest.raises(weft.UnsupportedError, match="use_collectives=False"):
        dcp.save(new, storage_writer=WeftStorageWriter(path), use_collectives=False)
    with fails(weft.MismatchError, "w: one shard is float32, and another is float64"):
        save({"w": new["w"].double() if rank else new["w"]}, path)
    with fails(weft.AbortedError, "one shared file system"):
        save(new, f"{path}-{rank}")

    reader = WeftStorageReader(path)
    dcp.load(found := zeros_like(old), storage_reader=reader)
    assert_same(found["w"].to_local(), old["w"].to_local())
    assert reader.stats.raw_bytes == old["w"].to_local().nbytes

    save(new, f"{path}-new")
    with fails(weft.AbortedError, "the ranks opened different checkpoints"):
        load(zeros_like(old), f"{path}-new" if rank else path)
    with fails(weft.NotFoundError, "nowhere"):
        load(zeros_like(old), f"{path}-nowhere" if rank else path)


def check_plan_caching(rank, path, mesh):
    """The plans are new, then cached, then cached but for a dtype, then new on one rank."""
    outside = DeviceMesh("cpu", [1])
    for step, (dtype, length) in enumerate(
        [(torch.float32, 2), (torch.float32, 2), (torch.bfloat16, 2), *[(torch.float32, 3)] * 2]
    ):
        state = {"w": sharded(randn(5, 3, seed=step).to(dtype), mesh, Shard(1)), "step": step}
        state |= {"own": randn(length)} if rank == 1 else {}
        state["outside"] = sharded(randn(4, seed=step), outside, Shard(0))
        save(state, path, dcp.DefaultSavePlanner(enable_plan_caching=True))
        found = weft.open(path).read()
        assert (found["step"], found["w"].itemsize) == (step, dtype.itemsize)
        assert_same(torch.tensor(found["w"].astype("f")).to(dtype), state["w"].full_tensor())
        np.testing.assert_equal(
            [found["own"], found["outside"]], [randn(length).numpy(), randn(4, seed=step).numpy()]
        )
        dist.barrier()


def check_async(root, mesh):
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # For the checkpoint processes' own group.
    group = dist.new_group(backend="gloo")
    for seed, mode in enumerate(AsyncCheckpointerType):
        stager = WeftStager()
        frozen = sharded(randn(600, 600, seed=seed), mesh, Shard(0))
        tuned = sharded(randn(600, 600, seed=seed + 10).bfloat16(), mesh, Shard(1))
        results = []
        for step in range(4):
            path = root / mode.value / str(step)
            expected = {"frozen": frozen.full_tensor(), "tuned": tuned.full_tensor(), "step": step}
            future = dcp.async_save(
                {"frozen": frozen, "tuned": tuned, "step": step},
                storage_writer=WeftStorageWriter(path, store_root=root, delta=True),
                planner=dcp.DefaultSavePlanner(enable_plan_caching=step > 1),
                process_group=group,
                async_checkpointer_type=mode,
                async_stager=stager if step else None,
            )
            tuned.to_local()[step::100] += 1
            results.append(future.result().storage_data)
            assert_same(load(zeros_like(expected) | {"step": -1}, path), expected)
        for first, *later in zip(*results):
            assert [stats.shared_bytes for stats in later] == [frozen.to_local().nbytes] * 3
            assert all(stats.written_bytes < first.written_bytes / 8 for stats in later)


def on_three(rank, root):
    mesh = init_device_mesh("cpu", (3,))
    return [resumed(root / name, mesh).gathered() for name in ("fsdp", "stock")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def four(root):
    return run_processes(on_four, 4, root, framework="torch")


@pytest.fixture(scope="module")
def two(root, four):
    return run_processes(on_two, 2, root, framework="torch")


def test_replicas_are_read_once(root, four):
    stored = sum(file.stat().st_size for file in (root / "replicas").iterdir())
    assert sum(read[True] for _, read in four) <= 1.25 * stored
    assert sum(read[False] for _, read in four) > 3 * stored


def test_the_layout_is_recorded(root, four):
    sharding = weft.open(root / "replicas")["w0"].sharding
    assert (sharding.axes, sharding.mesh) == (("dp", "tp"), (2, 2))
    assert (sharding.devices, sharding.spec) == ((0, 1, 2, 3), (("dp",), ("tp",)))
    assert weft.open(root / "tp")["run.model.0.weight"].sharding.spec == (("tp", "dp"), ())


def test_tensor_parallel_from_four_ranks_to_two(four, two):
    for _, from_four in two:
        np.testing.assert_equal(from_four, [four[0][0]] * 2)


def test_fsdp_from_two_ranks_to_three(root, two):
    for found in run_processes(on_three, 3, root, framework="torch"):
        np.testing.assert_equal(found, [two[0][0]] * 2)


@single_process
def test_fsdp_from_two_ranks_to_one(root, two):
    np.testing.assert_equal(resumed(root / "fsdp").gathered(), two[0][0])
