import pytest
from numpy.testing import assert_equal

import weft_orbax as weft

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh  # noqa: E402

from weft_orbax.dcp import WeftStorageReader, WeftStorageWriter  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def load(url, state):
    target = {name: torch.tensor(array).zero_() for name, array in state.items()}
    dcp.load(target, storage_reader=WeftStorageReader(url))
    return {name: tensor.numpy() for name, tensor in target.items()}


def test_save_and_overwrite(bucket, state):
    dcp.save({"old": torch.ones(3)}, storage_writer=WeftStorageWriter(bucket))
    tensors = {name: torch.tensor(array) for name, array in state.items()}
    dcp.async_save(tensors, storage_writer=WeftStorageWriter(), checkpoint_id=bucket).result()
    assert_equal(load(bucket, state), state)
    assert_equal(weft.open(bucket).read(), state)


def test_torch_shares_what_numpy_saved(bucket, state, objects, fresh_process):
    weft.save(f"{bucket}/numpy", state, store_root=bucket)
    packs = objects(bucket, ".pack")
    fresh_process()
    tensors = {name: torch.tensor(array) for name, array in state.items()}
    dcp.save(tensors, storage_writer=WeftStorageWriter(f"{bucket}/torch", store_root=bucket))
    assert objects(bucket, ".pack") == packs
    assert_equal(load(f"{bucket}/torch", state), state)


def save_rows_and_load_columns(rank, root, array):
    mesh = init_device_mesh("cpu", (2,))
    rows = distribute_tensor(torch.tensor(array), mesh, [Shard(0)])
    dcp.save({"w": rows}, storage_writer=WeftStorageWriter(f"{root}/1", store_root=root))
    columns = distribute_tensor(torch.zeros(array.shape), mesh, [Shard(1)])
    dcp.load({"w": columns}, storage_reader=WeftStorageReader(f"{root}/1"))
    return columns.to_local().numpy()


def test_two_ranks(s3, state, processes):
    halves = processes(save_rows_and_load_columns, 2, s3, state["w"], framework="torch")
    assert_equal(halves, [state["w"][:, :768], state["w"][:, 768:]])
