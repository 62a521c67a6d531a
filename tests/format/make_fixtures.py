"""Writes the fixtures by each adapter: `python -m tests.format.make_fixtures NEW_DIRECTORY`.

The committed ones stand for checkpoints that users hold. Add to them, and never write them again.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import weft_orbax as weft
from tests.fixtures.processes import run_processes
from tests.format import contents
from tests.format.editing import edited

LOCATION = "/data"


def save_by_orbax(rank, folder):
    import jax
    import orbax.checkpoint as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))

    def put(array, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    state = {
        "params": {name: put(x, "data", "model") for name, x in contents.jax_arrays().items()},
        "key": jax.random.wrap_key_data(put(np.array([0, 42], np.uint32))),
        "step": 5,
    }
    with ocp.CheckpointManager(folder, handler_registry=weft.handler_registry()) as manager:
        manager.save(5, args=ocp.args.StandardSave(state))


def save_by_dcp(rank, folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    from weft_orbax.dcp import WeftStorageWriter

    model = {
        name: torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype)).reshape(shape)
        for name, (dtype, shape, content) in contents.torch_tensors().items()
    }
    mesh = init_device_mesh("cpu", (2,))
    model["weights"] = distribute_tensor(model["weights"], mesh, [Shard(0)], src_data_rank=None)
    dcp.save({"model": model, **contents.torch_values()}, storage_writer=WeftStorageWriter(folder))


def save_alone(rank, folder):
    options = {"share": False, "metadata": contents.METADATA, "fingerprint": "fixture"}
    weft.save(folder / "numpy", contents.numpy_tree(), **options)
    weft.save(folder / "uncompressed", contents.numpy_tree(), compression="none", **options)
    weft.save(folder / "grid", contents.grid_tree(), share=False)
    with tempfile.TemporaryDirectory(dir=folder) as first:
        weft.save(first, contents.tuning_step(1), delta=True)
        weft.save(folder / "delta", contents.tuning_step(2), delta=True)


def save_to_store(rank, store, run, steps):
    with mock.patch.object(os, "link", side_effect=PermissionError):
        for step in steps:
            weft.save(
                store / run / str(step), contents.tuning_step(step), store_root=store, delta=True
            )


def relocate(folder):
    """Makes the files that record where they were saved name a neutral place."""
    for file in [*folder.glob("store/**/weft.root"), *folder.rglob("*.tiles")]:
        with edited(file) as body:
            holder, key = (body["store"], 1) if "store" in body else (body, "checkpoint")
            holder[key] = holder[key].replace(str(folder), LOCATION)
    for file in folder.rglob("commit_success.txt"):
        file.write_text(file.read_text().replace(str(folder), LOCATION))


def make(folder):
    folder.mkdir()  # Fails on the committed fixtures, which must never be written again.
    run_processes(save_alone, 1, folder)
    run_processes(save_to_store, 1, folder / "store", "first", [1])
    run_processes(save_to_store, 1, folder / "store", "second", [1, 2])
    run_processes(save_by_orbax, 2, folder / "orbax", framework="jax")
    run_processes(save_by_dcp, 2, folder / "dcp", framework="torch")
    relocate(folder)


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
