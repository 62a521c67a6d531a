import dataclasses
import errno
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import weft_orbax as weft
from tests.dcp.support import (
    Wrapped,
    assert_same,
    fails,
    load,
    randn,
    save,
    single_process,
    zeros_like,
)
from weft_orbax.dcp import WeftStorageWriter
from weft_orbax.storage.local import LocalFile

pytestmark = single_process


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_an_overwrite_replaces_only_the_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save({"w": randn(9)}, tmp_path)
    with fails(weft.ExistsError, "overwrite=True"):
        save({"w": randn(9, seed=1)}, tmp_path, overwrite=False)
    save({"w": randn(9, seed=2)}, tmp_path)
    assert_same(load({"w": torch.zeros(9)}, tmp_path)["w"], randn(9, seed=2))
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert [len(list(tmp_path.glob(kind))) for kind in ("*.pack", "*.part")] == [1, 1]


class FailsOnSecond(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item):
        if write_item.index.fqn == "b":
            raise OSError("second tensor")
        return super().resolve_data(write_item)


def test_a_failed_save_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    save({"a": randn(9), "b": randn(9, seed=1)}, tmp_path)
    before = files(tmp_path)
    new = {"a": randn(9, seed=2), "b": randn(9, seed=3)}
    with fails(OSError, "second tensor"):
        save(new, tmp_path, FailsOnSecond())

    def full(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalFile, "finish", full)
    with fails(weft.StorageError, "No space left"):
        save(new, tmp_path)
    assert files(tmp_path) == before


def test_the_marker_is_no_pickle(tmp_path):
    save({"w": randn(1)}, tmp_path)
    with pytest.raises(pickle.UnpicklingError):
        pickle.loads((tmp_path / ".metadata").read_bytes())


class Scaled(Wrapped):
    scale = torch.ones(())

    def __tensor_flatten__(self):
        return ["inner", "scale"], None


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_tensors_that_are_more_than_elements_are_refused(tmp_path):
    for tensor, cause in [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.quantize_per_tensor(randn(2), 0.1, 0, torch.qint8), "quantized"),
        (torch.empty(2, device="meta"), "meta device"),
        (Scaled(randn(2)), "Scaled holds more"),
    ]:
        with fails(weft.UnsupportedError, f"layer.w: .*{cause}"):
            save({"layer": {"w": tensor}}, tmp_path)
    assert not files(tmp_path)


class HalfOnly(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        (item,) = (plan := super().create_local_plan()).items
        data = dataclasses.replace(item.tensor_data, size=torch.Size([8]))
        return dataclasses.replace(plan, items=[dataclasses.replace(item, tensor_data=data)])


def test_a_hole_is_refused(tmp_path):
    with fails(weft.MismatchError, "w: the shards leave a hole"):
        save({"w": randn(4)}, tmp_path, HalfOnly())


def test_plan_caching_follows_values_and_dtypes(tmp_path):
    class Caching(dcp.DefaultSavePlanner):
        pass

    states = [
        {"w": randn(4), "step": 0},
        {"w": randn(4, seed=1), "step": 1},
        {"w": randn(4, seed=2).bfloat16(), "step": 2},
        {"w": randn(5), "step": 3, "more": randn(1)},
    ]
    writer, identities = WeftStorageWriter(), set()
    for state in states:
        planner = Caching(enable_plan_caching=True)
        dcp.save(state, storage_writer=writer, planner=planner, checkpoint_id=tmp_path)
        assert_same(load(zeros_like(state) | {"step": -1}, tmp_path), state)
        assert weft.open(tmp_path)["w"].dtype.itemsize == state["w"].itemsize
        identities.add(weft.open(tmp_path).source.identity)
    assert len(identities) == len(states)


def test_a_plan_cached_for_the_stock_writer_is_refused(tmp_path):
    class Borrowed(dcp.DefaultSavePlanner):
        pass

    state = {"w": randn(4)}
    dcp.save(state, checkpoint_id=tmp_path / "a", planner=Borrowed(enable_plan_caching=True))
    with fails(weft.UnsupportedError, "cached this plan for another storage writer"):
        save(state, tmp_path / "b", Borrowed(enable_plan_caching=True))


def test_one_process_needs_no_collectives_or_flattening(tmp_path):
    state = {"w": randn(4), "options": {"lr": 0.5}}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    writer = WeftStorageWriter(tmp_path)
    dcp.save(state, storage_writer=writer, planner=planner, use_collectives=False)
    assert weft.open(tmp_path)["options"] == {"lr": 0.5}
    assert_same(load({"w": torch.zeros(4)}, tmp_path)["w"], randn(4))


def test_sharing(tmp_path, fresh_process):
    frozen = randn(600, 600)
    first = save({"frozen": frozen, "w": randn(9)}, tmp_path / "1", store_root=tmp_path)
    second = save({"frozen": frozen, "w": randn(9, seed=1)}, tmp_path / "2")
    assert (first.shared_bytes, second.shared_bytes) == (0, frozen.nbytes)
    assert save({"frozen": frozen}, tmp_path / "3", share=False).shared_bytes == 0

    fresh_process()
    assert save({"copy": frozen}, tmp_path / "4", store_root=tmp_path).shared_bytes == frozen.nbytes
    fresh_process()
    load({"frozen": torch.zeros(600, 600)}, tmp_path / "3")
    assert save({"frozen": frozen}, tmp_path / "5").shared_bytes == frozen.nbytes


def test_deltas(tmp_path):
    weights = randn(800, 800).bfloat16()
    whole = save({"w": weights}, tmp_path / "1", delta=True)
    weights[::40] += 0.25
    assert save({"w": weights}, tmp_path / "2", delta=True).written_bytes < whole.written_bytes / 3
    assert_same(load({"w": torch.zeros_like(weights)}, tmp_path / "2")["w"], weights)
