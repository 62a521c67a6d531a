"""Tensors on one CUDA device."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.dcp.support import DTYPES, assert_same, load, randn, save, single_process, zeros_like
from weft_orbax.dcp import WeftStager, WeftStorageReader, WeftStorageWriter, load_module

pytestmark = [
    single_process,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


def on_host(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def save_staged(state, path):
    dcp.async_save(
        state, storage_writer=WeftStorageWriter(path), async_stager=WeftStager()
    ).result()


def hold_up_the_stream():
    torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize("saver", [save, save_staged])
def test_awkward_tensors(tmp_path, saver):
    state = {
        "big": randn(5000, 2100),
        "strided": randn(64, 32).bfloat16().t(),
        "zero_d": torch.ones(()),
        "empty": torch.zeros(0, 3),
    }
    saver({name: tensor.cuda() for name, tensor in state.items()}, tmp_path)
    assert_same(load(zeros_like(state), tmp_path), state)
    target = {name: torch.zeros_like(tensor, device="cuda") for name, tensor in state.items()}
    target["big"] = torch.zeros(2100, 5000, dtype=torch.float64, device="cuda").t()
    load(target, tmp_path, memory_limit=32 << 20)
    assert_same(on_host(target), state | {"big": state["big"].double()})


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("saver", [save, save_staged])
def test_every_dtype_keeps_its_bits(tmp_path, saver):
    rng = np.random.default_rng(0)
    raw = {
        name: torch.from_numpy(
            rng.integers(2 if name == "bool" else 256, size=(1100, 1200 * d.itemsize), dtype="u1")
        )
        for name, d in DTYPES.items()
    }
    saver({name: raw[name].cuda().view(d) for name, d in DTYPES.items()}, tmp_path)
    found = {name: torch.zeros_like(data, device="cuda") for name, data in raw.items()}
    load({name: found[name].view(d) for name, d in DTYPES.items()}, tmp_path)
    assert_same(on_host(found), raw)


@pytest.mark.parametrize("saver", [save, save_staged])
def test_copies_wait_for_the_work_that_is_queued(tmp_path, saver):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {"w": randn(3000, 3000).cuda()}
        hold_up_the_stream()
        state["w"] *= 2
        saver(state, tmp_path)
        hold_up_the_stream()
        state["w"].zero_()
        load(state, tmp_path)
        assert_same(on_host(state), {"w": randn(3000, 3000) * 2})


def test_a_meta_model_loads_onto_the_device(tmp_path):
    original = nn.Linear(300, 200)
    save(original.state_dict(), tmp_path)
    model = nn.Linear(300, 200, device="meta")
    load_module(model, WeftStorageReader(tmp_path), device="cuda")
    assert model.weight.is_cuda
    assert_same(on_host(model.state_dict()), dict(original.state_dict()))


def fsdp_rank(rank, root):
    os.environ.update(MASTER_ADDR="127.0.0.1", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{root}/meet", rank=0, world_size=1)
    model = fully_shard(nn.Linear(1500, 1200), mesh=init_device_mesh("cuda", (1,)))
    state = model.state_dict()

    def check(path, expected):
        target = load(zeros_like(state), path, spread_replicas=True)
        assert_same({name: tensor.to_local() for name, tensor in target.items()}, expected)

    def values():
        return {name: tensor.to_local().clone() for name, tensor in state.items()}

    save(state, root / "plain")
    check(root / "plain", values())
    for mode in AsyncCheckpointerType:
        stager = WeftStager()
        for step in range(3):
            path, expected = root / mode.value / str(step), values()
            saving = dcp.async_save(
                state,
                storage_writer=WeftStorageWriter(path),
                async_checkpointer_type=mode,
                async_stager=stager,
            )
            state["weight"].to_local().add_(1)
            saving.result()
            check(path, expected)
    dist.destroy_process_group()
    return True


def test_fsdp_over_nccl_in_every_mode(tmp_path, processes):
    assert processes(fsdp_rank, 1, tmp_path) == [True]
