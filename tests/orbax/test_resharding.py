import math

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings, strategies as st

import weft_orbax as weft
from tests.fixtures.arrays import (
    NARROW,
    WIDE,
    abstract,
    assert_same,
    assert_shards,
    put,
    random_bits,
    sharding,
)

MESHES = [(1,), (2,), (3,), (5,), (7,), (8,), (2, 2), (2, 3), (2, 4), (4, 2), (2, 2, 2), (1, 3, 2)]


@st.composite
def layouts(draw, rank):
    """A sharding, and how many ways it splits each axis."""
    mesh = draw(st.sampled_from(MESHES))
    spec, ways = [()] * rank, [1] * rank
    for name, size in draw(st.permutations(list(zip("abc", mesh)))):
        if (axis := draw(st.integers(-1, rank - 1))) >= 0:
            spec[axis] += (name,)
            ways[axis] *= size
    return sharding(mesh, *(axes or None for axes in spec)), ways


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data(), st.integers(0, 4), st.sampled_from(NARROW))
def test_every_device_shard_is_the_numpy_slice(tmp_path_factory, data, rank, dtype):
    (before, old_ways), (after, new_ways) = data.draw(layouts(rank)), data.draw(layouts(rank))
    lengths = st.sampled_from([1, 2, 3, 0, 11, 389] if rank <= 2 else [1, 2, 3, 0, 5])
    shape = tuple(math.lcm(a, b) * data.draw(lengths) for a, b in zip(old_ways, new_ways))
    values, path = random_bits(shape, dtype), tmp_path_factory.mktemp("resharded")
    handler = weft.WeftCheckpointHandler()
    handler.save(path, weft.WeftSave({"x": put(values, before)}))
    restored = handler.restore(path, weft.WeftRestore({"x": abstract(values, after)}))["x"]
    assert restored.sharding == after
    assert_shards(restored, values)
    assert handler.stats.raw_bytes <= values.nbytes


@pytest.mark.parametrize("x64", [False, True])
def test_every_dtype_crosses_meshes_through_the_manager(manager, x64):
    values = {dtype: random_bits((24, 40), dtype) for dtype in (WIDE if x64 else NARROW)}
    values |= {f"{dtype} scalar": random_bits((), dtype) for dtype in values}

    def placed(make, mesh, *spec):
        return {k: make(v, sharding(mesh, *spec[: v.ndim])) for k, v in values.items()}

    with jax.enable_x64(x64), manager() as run:
        run.save(1, args=ocp.args.StandardSave(placed(put, (8,), "a")))
        restored = run.restore(1, args=ocp.args.StandardRestore(placed(abstract, (3, 2), "a", "b")))
        as_numpy = run.restore(1, args=ocp.args.StandardRestore(values))
    for name, expected in values.items():
        assert_shards(restored[name], expected)
        assert type(as_numpy[name]) is np.ndarray
        assert_same(as_numpy[name], expected)


def test_a_tile_is_read_once_for_all_its_devices(saved, checkpointer):
    values = random_bits((2048, 2048), "float32")
    restore = saved({"x": put(values, sharding((2, 4), "a"))})
    assert checkpointer.stats.written_bytes < 1.01 * values.nbytes
    for target in (sharding((8,)), sharding((8,), None, "a")):
        assert_shards(restore({"x": abstract(values, target)})["x"], values)
        assert checkpointer.stats.read_bytes < 1.01 * values.nbytes


def test_a_column_slice_reads_little_more_than_its_share(saved, tmp_path):
    values = random_bits((8192, 8192), "uint8")
    saved({"x": put(values, sharding((8,), "a"))})
    checkpoint = weft.open(tmp_path / "saved")
    assert_same(checkpoint["x"][:, 3072:4096], values[:, 3072:4096])
    assert checkpoint.stats.read_bytes <= 1.25 * values.nbytes / 8
