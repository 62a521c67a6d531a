"""Scalars, plain values and dtypes, from each framework to the other."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch

import weft_orbax as weft
from tests.crossing import support
from tests.dcp.support import fails, single_process
from tests.fixtures import arrays
from tests.fixtures.arrays import abstract, assert_same, assert_shards, put, random_bits, sharding

pytestmark = single_process

BOTH = [name for name in arrays.NARROW if hasattr(torch, name)]


def test_every_dtype_that_both_have_crosses_bit_for_bit(tmp_path):
    # torch's sub-byte integers are names without kernels, which stock DCP can't plan for.
    values = {name: random_bits((4, 8), name) for name in BOTH if not name.endswith(("t2", "t4"))}
    support.jax_save(tmp_path / "jax", {k: put(x, sharding((4,), "a")) for k, x in values.items()})
    blank = {name: support.to_torch(np.zeros_like(x)) for name, x in values.items()}
    support.torch_save(tmp_path / "torch", support.torch_load(tmp_path / "jax", blank))
    target = {name: abstract(x, sharding((8,), None, "a")) for name, x in values.items()}
    back = support.jax_restore(tmp_path / "torch", target)
    for name, expected in values.items():
        assert_same(support.to_numpy(blank[name]), expected)
        assert_shards(back[name], expected)


def test_jax_scalars_load_as_tensors_and_as_python_numbers(tmp_path):
    saved = {"array": jnp.int32(7), "numpy": np.float32(0.5), "python": 3, "flag": jnp.bool(True)}
    support.jax_save(tmp_path / "step", saved | {"name": "run"})
    numbers = {"array": 0, "numpy": 0.0, "python": 0, "flag": False}
    expected = {"array": 7, "numpy": 0.5, "python": 3, "flag": True}
    tensors = support.torch_load(tmp_path / "step", jax.tree.map(torch.tensor, numbers))
    assert {name: x.item() for name, x in tensors.items()} == expected
    loaded = support.torch_load(tmp_path / "step", numbers | {"name": ""})
    assert repr(loaded) == repr(expected | {"name": "run"})


def test_torch_scalars_restore_as_arrays_and_as_python_numbers(tmp_path):
    saved = {"count": torch.tensor(7), "step": torch.tensor(12.0), "epoch": 3, "lr": 0.25}
    support.torch_save(tmp_path, saved)
    numbers = {"count": 7, "epoch": 3, "lr": 0.25, "step": 12.0}
    assert repr(support.jax_restore(tmp_path, {k: 0 * x for k, x in numbers.items()})) == repr(
        numbers
    )
    replicated = sharding((2, 4))
    target = {name: abstract(jnp.asarray(x), replicated) for name, x in numbers.items()}
    for name, array in support.jax_restore(tmp_path, target).items():
        assert array.sharding == replicated
        assert_same(array, jnp.asarray(numbers[name]))


def test_a_manager_restores_a_step_that_torch_wrote_through_a_mapping(tmp_path):
    weight = random_bits((8, 16), "float32")
    state = {"model": {"fc.weight": support.to_torch(weight)}, "lr": 0.5}
    support.torch_save(tmp_path / "4" / "default", state)
    mapping = weft.Mapping([weft.Rule("model.fc.weight", "kernel", "o i -> i o")])
    target = {"kernel": abstract(weight.T, sharding((2, 4), "a", "b")), "lr": 0.0}
    with ocp.CheckpointManager(tmp_path, handler_registry=weft.handler_registry()) as manager:
        restored = manager.restore(4, args=weft.WeftRestore(target, mapping=mapping))
    assert_shards(restored["kernel"], weight.T)
    assert restored["lr"] == 0.5


def test_a_torch_tuple_restores_in_jax(tmp_path):
    support.torch_save(tmp_path, {"adam": {"betas": (0.9, 0.99)}})
    assert support.jax_restore(tmp_path) == {"adam": {"betas": (0.9, 0.99)}}
    target = {"adam": {"betas": (0.0, 0.0)}}
    assert support.jax_restore(tmp_path, target) == {"adam": {"betas": (0.9, 0.99)}}


def test_a_dtype_that_jax_lacks_names_the_tensor(tmp_path):
    packed = torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    support.torch_save(tmp_path, {"layer": {"packed": packed}})
    for target in (None, {"layer": {"packed": jnp.zeros(4, jnp.uint8)}}):
        with pytest.raises(weft.UnsupportedError, match=r"layer\.packed: .* float4_e2m1fn_x2"):
            support.jax_restore(tmp_path, target)


def test_a_dtype_that_torch_lacks_names_the_tensor_or_is_cast(tmp_path):
    values = np.array([1, -2, 0.5], jnp.float8_e3m4)
    support.jax_save(tmp_path / "step", {"layer": {"scale": jnp.asarray(values)}})
    with fails(weft.UnsupportedError, r"layer\.scale: torch has no dtype float8_e3m4"):
        support.torch_load(tmp_path / "step", {"layer.scale": torch.empty(3, dtype=torch.bits8)})
    loaded = support.torch_load(tmp_path / "step", {"layer.scale": torch.zeros(3)})
    assert_same(loaded["layer.scale"], values.astype(np.float32))
