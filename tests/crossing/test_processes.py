"""Crossing between real JAX hosts and torch ranks."""

import numpy as np
from blake3 import blake3

import weft_orbax as weft
from tests.crossing import support
from tests.fixtures.arrays import abstract, assert_same, assert_shards, put, random_bits, sharding

# Shape, dtype, and the axis that torch shards. Three ranks cut each one unevenly.
FORMS = {
    "embed": ((1300, 1100), "bfloat16", 0),
    "kernel": ((8, 20, 4), "float32", 1),
    "counts": ((4, 4), "int32", 1),
    "fp8": ((16, 8), "float8_e4m3fn", 0),
}


def arrays():
    return {name: random_bits(shape, dtype) for name, (shape, dtype, _) in FORMS.items()}


def save_from_jax(rank, path):
    params = {name: put(x, sharding((2, 2), "a", "b")) for name, x in arrays().items()}
    support.jax_save(path, {"params": params, "step": 3})


def pass_through_torch(rank, source, destination):
    params = {
        name: support.distributed(support.to_torch(np.zeros_like(x)), FORMS[name][2])
        for name, x in arrays().items()
    }
    state = support.torch_load(source, {"params": params, "step": 0})
    support.torch_save(destination, state)
    return {name: support.to_numpy(x.to_local()) for name, x in params.items()}


def restore_in_jax(rank, path):
    target = {name: abstract(x, sharding((4,), None, "a")) for name, x in arrays().items()}
    state = support.jax_restore(path, {"params": target, "step": 0})
    for name, expected in arrays().items():
        assert_shards(state["params"][name], expected)
    return state["step"]


def test_two_jax_hosts_to_three_torch_ranks_and_back(tmp_path, processes):
    first, second = tmp_path / "jax", tmp_path / "torch"
    processes(save_from_jax, 2, first, framework="jax")
    held = processes(pass_through_torch, 3, first, second, framework="torch")
    assert processes(restore_in_jax, 2, second, framework="jax") == [3, 3]
    for name, expected in arrays().items():
        assert_same(np.concatenate([shards[name] for shards in held], FORMS[name][2]), expected)
        digests = {weft.open(path)[f"params.{name}"].digest() for path in (first, second)}
        assert digests == {blake3(expected.tobytes()).hexdigest()}


def large():
    return random_bits((8192, 8192), "bfloat16")


def store_from_jax(rank, store, run, mesh):
    support.jax_save(store / run, {"w": put(large(), sharding(mesh, "a", "b"))}, store_root=store)


def store_from_torch(rank, store, run):
    state = {"w": support.distributed(support.to_torch(large()), 1)}
    support.torch_save(store / run, state, store_root=store)


def disk_use(folder):
    """A file with several links counts once."""
    stats = [file.stat() for file in folder.rglob("*") if file.is_file()]
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def test_one_store_keeps_one_copy_across_meshes_and_frameworks(tmp_path, processes):
    processes(store_from_jax, 1, tmp_path, "rows", (8, 1), devices=8)
    one_copy = disk_use(tmp_path)
    processes(store_from_jax, 1, tmp_path, "grid", (2, 4), devices=8)
    processes(store_from_torch, 2, tmp_path, "torch", framework="torch")
    expected = large()
    print(f"three saves take {disk_use(tmp_path) / one_copy:.5f} of one")
    assert disk_use(tmp_path) <= 1.05 * min(one_copy, expected.nbytes)
    digests = {weft.open(tmp_path / run)["w"].digest() for run in ("rows", "grid", "torch")}
    assert digests == {blake3(expected.tobytes()).hexdigest()}
