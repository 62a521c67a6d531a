"""The states that are timed, as NumPy trees, and how they are laid out on devices."""

import ml_dtypes
import numpy as np

from benchmarks import smollm


def normal(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02).astype(dtype)


def _many(count, shape, dtype=np.float32):
    return {f"w{i}": normal(shape, dtype, i) for i in range(count)}


def _integers():
    rng = np.random.default_rng(0)
    return {
        "tokens": rng.integers(0, 50_000, (4096, 8192), np.int32),
        "quantised": np.clip(normal((8192, 16384)) * 1500, -127, 127).astype(np.int8),
    }


MAIN = {
    "SmolLM2 bf16": smollm.published,
    "SmolLM2 f32 + Adam": smollm.adam_state,
    "3,000 small leaves": lambda: _many(3000, (64, 64)),
    "1 GB stacked leaf": lambda: {"layers": normal((32, 2048, 4096))},
}

UNTUNED = {
    "1 MB": lambda: _many(16, (128, 128)),
    "odd dimensions": lambda: _many(12, (2008, 2731)),
    "1-D": lambda: _many(3, (24_000_008,)),
    "5-D": lambda: _many(6, (8, 12, 7, 100, 300), ml_dtypes.bfloat16),
    "integers": _integers,
    "float8": lambda: {
        name: (array * 500).astype(ml_dtypes.float8_e4m3fn)
        for name, array in _many(16, (4096, 4096)).items()
    },
}


def large(gigabytes):
    """A state of 256 MiB leaves, no two tiles of which are equal."""
    first = normal((8192, 8192))
    return {f"w{i}": first * np.float32(1 + i / 1000) for i in range(round(gigabytes * 4))}


def layers(gigabytes):
    """The float32 layers of a transformer 2,048 wide, no two tiles of which are equal."""
    shapes = dict.fromkeys("qkvo", (2048, 2048)) | dict.fromkeys(("gate", "up"), (2048, 5632))
    shapes |= {"down": (5632, 2048), "norm1": (2048,), "norm2": (2048,)}
    first = {name: normal(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    count = round(gigabytes * 1e9 / sum(array.nbytes for array in first.values()))
    return {
        f"layer{i}_{name}": array * np.float32(1 + i / 1000)
        for i in range(count)
        for name, array in first.items()
    }


def on_devices(tree, mesh_shape, abstract=False):
    """Splits each array's leading axes over the mesh's axes, where they divide."""
    import jax

    devices = np.array(jax.devices()[: np.prod(mesh_shape)]).reshape(mesh_shape)
    mesh = jax.sharding.Mesh(devices, tuple("ab"[: len(mesh_shape)]))

    def place(array):
        axes = zip(mesh.axis_names, mesh_shape, array.shape)
        spec = jax.sharding.PartitionSpec(*(a if n % ways == 0 else None for a, ways, n in axes))
        sharding = jax.sharding.NamedSharding(mesh, spec)
        if abstract:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        return jax.device_put(array, sharding)

    return jax.block_until_ready(jax.tree.map(place, tree))
