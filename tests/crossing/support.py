"""Saving and loading on each side. A process imports only the framework that it uses."""

import ml_dtypes
import numpy as np

import weft_orbax as weft


def jax_save(path, state, **options):
    with weft.WeftCheckpointer(**options) as checkpointer:
        checkpointer.save(path, state)


def jax_restore(path, target=None, **fields):
    with weft.WeftCheckpointer() as checkpointer:
        return checkpointer.restore(path, target, **fields)


def torch_save(path, state, **options):
    from tests.dcp.support import save

    save(state, path, **options)


def torch_load(path, state, **options):
    from tests.dcp.support import load

    return load(state, path, **options)


def to_torch(array):
    import torch

    content = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return content.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def to_numpy(tensor):
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    content = tensor.detach().flatten().view(torch.uint8).numpy()
    return content.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def distributed(tensor, axis):
    """The tensor, which every rank has, sharded over all ranks."""
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(tensor, mesh, [Shard(axis)], src_data_rank=None)
