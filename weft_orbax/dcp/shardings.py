"""A DTensor's layout, as the manifest records it."""

import functools

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from weft_orbax.core.leaves import Sharding


def sharding_of(tensor: object) -> Sharding | None:
    if not isinstance(tensor, DTensor):
        return None
    return _sharding(tensor.device_mesh, tuple(tensor.placements), tensor.ndim)


@functools.lru_cache(maxsize=64)
def _sharding(mesh: DeviceMesh, placements: tuple[Placement, ...], ndim: int) -> Sharding:
    axes = tuple(mesh.mesh_dim_names or (f"dim{axis}" for axis in range(mesh.ndim)))
    # A strided shard, as from FSDP over tensor parallelism, splits what the others have split.
    splits = sorted(zip(axes, placements), key=lambda split: hasattr(split[1], "split_factor"))
    spec = tuple(
        tuple(axis for axis, how in splits if getattr(how, "dim", None) in (dim, dim - ndim))
        for dim in range(ndim)
    )
    ranks = tuple(mesh.mesh.flatten().tolist())
    return Sharding(axes, tuple(mesh.shape), ranks, spec, platform=mesh.device_type)
