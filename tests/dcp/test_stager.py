import gc
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.dcp.support import Wrapped, assert_same, load, randn, single_process, zeros_like
from weft_orbax.dcp import WeftStager, WeftStorageWriter

pytestmark = single_process

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.gpu,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA"),
        ],
    ),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["stock", "blocking", "overlap"])
def test_training_may_go_on_during_a_save(tmp_path, kind, device):
    stager = None if kind == "stock" else WeftStager(overlap=kind == "overlap")
    state = {"w": randn(50, 9).to(device).t(), "seen": [0], "n": torch.tensor(0)}
    go, saves = threading.Event(), []

    class Held(WeftStorageWriter):
        def prepare_local_plan(self, plan):
            go.wait()
            return super().prepare_local_plan(plan)

    try:
        for step in range(3):
            save = dcp.async_save(
                state, storage_writer=Held(tmp_path / str(step)), async_stager=stager
            )
            if kind == "overlap":
                save.staging_completion.result()
                save = save.upload_completion
            saves.append(save)
            state["w"] *= 2
            state["n"] += 1
            state["seen"].append(step + 1)
    finally:
        go.set()
    for step, save in enumerate(saves):
        save.result()
        found = load({"w": torch.zeros(9, 50), "seen": [], "n": 0}, tmp_path / str(step))
        expected = {"w": randn(50, 9).t() * 2**step, "seen": [*range(step + 1)], "n": step}
        assert_same(found, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_one_buffer_serves_every_save(tmp_path, device):
    stager, planner, buffers = WeftStager(), dcp.DefaultSavePlanner(), []
    gc.disable()  # Reuse must not wait for a collection.
    try:
        for step in range(3):
            state = {"w": randn(100, seed=step).to(device)}
            writer = WeftStorageWriter(tmp_path)
            save = dcp.async_save(
                state, storage_writer=writer, planner=planner, async_stager=stager
            )
            save.result()
            buffers.append(planner.state_dict["w"])
            assert_same(load(zeros_like(state), tmp_path), state)
    finally:
        gc.enable()
    assert len({buffer.data_ptr() for buffer in buffers}) == 1
    assert device == "cpu" or buffers[0].is_pinned()


def test_snapshots_of_changing_and_awkward_state():
    stager = WeftStager()
    stager.stage({"w": randn(2)})
    tied, z = randn(300).bfloat16(), torch.complex(randn(2), randn(2, seed=1))
    nibbles = torch.arange(4, dtype=torch.uint8)
    state = {
        "a": {"tied": tied, "empty": torch.zeros(0, 2)},
        "b": [tied.detach(), torch.tensor(True)],
        "conjugate": z.conj(),
        "nibbles": nibbles.view(torch.uint4),
        "wrapped": Wrapped(inner := randn(3)),
    }
    snapshot = stager.stage(state)
    expected = {"a": {"tied": tied.clone(), "empty": torch.zeros(0, 2)}, "z": z.conj().clone()}
    for tensor in (tied, z, nibbles, inner):
        tensor.zero_()
    assert_same({"a": snapshot["a"], "z": snapshot["conjugate"]}, expected)
    assert snapshot["b"][0].data_ptr() == snapshot["a"]["tied"].data_ptr()
    assert snapshot["nibbles"].view(torch.uint8).tolist() == [0, 1, 2, 3]
    assert_same(snapshot["wrapped"].inner, randn(3))
