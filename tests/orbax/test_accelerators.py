"""The paths that accelerators take. CPU devices are sent down them too."""

import threading
import tracemalloc

import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import weft_orbax as weft
from tests.fixtures.arrays import (
    NARROW,
    abstract,
    assert_same,
    assert_shards,
    put,
    random_bits,
    sharding,
)
from weft_orbax.core.write import Shard
from weft_orbax.orbax import snapshot

MIB = 1 << 20
DEVICES = min(jax.device_count(), 2)
VALUES = {f"w{i}": random_bits((1024, 1024), "int32", i) for i in range(4)}


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def accelerator(request, monkeypatch):
    if jax.default_backend() != request.param:
        pytest.skip(f"needs the {request.param} backend")
    monkeypatch.setattr(snapshot, "is_host", lambda device: False)
    monkeypatch.setattr(snapshot, "_saved_before", threading.Event())


def state_of(values):
    return {name: put(array, sharding((DEVICES,), "a")) for name, array in values.items()}


def stored_tiles(path):
    source = weft.open(path).source
    return [
        [(box, s.id, s.length) for box, s in sorted(source.tiles(leaf))] for leaf in source.leaves
    ]


def test_the_bytes_equal_those_of_the_host_path(tmp_path, monkeypatch):
    values = {dtype: random_bits((64, 48), dtype, i) for i, dtype in enumerate(NARROW)}
    with weft.WeftCheckpointer(share=False) as checkpointer:
        checkpointer.save(tmp_path / "pinned", state_of(values))
        restored = checkpointer.restore(tmp_path / "pinned")
        monkeypatch.setattr(snapshot, "is_host", lambda device: True)
        checkpointer.save(tmp_path / "viewed", state_of(values))
    assert stored_tiles(tmp_path / "pinned") == stored_tiles(tmp_path / "viewed")
    for name, expected in values.items():
        assert_shards(restored[name], expected)


@pytest.mark.parametrize(
    ("saved_before", "peak", "on_device"),
    [(True, 100 * MIB, True), (True, 990 * MIB, False), (False, 100 * MIB, False)],
)
def test_the_device_snapshot_needs_room_above_a_known_peak(
    tmp_path, monkeypatch, saved_before, peak, on_device
):
    stats = {"bytes_limit": 1000 * MIB, "peak_bytes_in_use": peak}
    monkeypatch.setattr(snapshot, "memory_stats", lambda device: stats)
    handler = weft.WeftCheckpointHandler(share=False)
    if saved_before:
        handler.save(tmp_path / "first", weft.WeftSave({"step": 0}))
    state = jax.tree.map(lambda x: x + 0, state_of(VALUES))
    shards = [shard.data for array in state.values() for shard in array.addressable_shards]
    before = {id(array) for array in jax.live_arrays() + shards}

    def copied_bytes():
        new = [array for array in jax.live_arrays() if id(array) not in before]
        return sum(array.nbytes for array in new if array.sharding.memory_kind != "pinned_host")

    save = handler.begin(tmp_path / "second", weft.WeftSave(state))
    jax.tree.map(lambda array: array.delete(), state)
    assert copied_bytes() == (16 * MIB if on_device else 0)
    save.run()
    assert copied_bytes() == 0
    jax.tree.map(assert_same, weft.open(tmp_path / "second").read(), VALUES)


@pytest.mark.parametrize("limit", [5 * MIB, 1000])
def test_past_the_snapshot_limit_save_blocks_while_the_data_drains(tmp_path, limit):
    host = {f"host{name}": values + 1 for name, values in VALUES.items()}
    state = jax.tree.map(lambda x: x + 0, state_of(VALUES) | host)
    with weft.WeftCheckpointer(snapshot_limit=limit) as checkpointer:
        checkpointer.save(tmp_path / "one", state)
        assert checkpointer.stats.raw_bytes >= 32 * MIB - limit
        for leaf in state.values():
            leaf.fill(0) if isinstance(leaf, np.ndarray) else leaf.delete()
    jax.tree.map(assert_same, weft.open(tmp_path / "one").read(), VALUES | host)


def test_a_shard_larger_than_the_memory_limit_streams_to_its_device(tmp_path):
    values = VALUES | {"large": random_bits((6000, 4100), "float32")}
    weft.save(tmp_path, values)
    target = {name: abstract(array, sharding((DEVICES,))) for name, array in values.items()}
    checkpointer = weft.WeftCheckpointer(memory_limit=64 * MIB)
    tracemalloc.start()
    restored = checkpointer.restore(tmp_path, target)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 20 * MIB and peak < 64 * MIB
    for name, expected in values.items():
        assert restored[name].sharding == target[name].sharding
        assert_shards(restored[name], expected)


# One offloaded leaf rules out copies on the device.
@pytest.mark.parametrize("kind", ["device", "pinned_host"])
def test_awkward_leaves(tmp_path, monkeypatch, kind):
    stats = {"bytes_limit": 1 << 40, "peak_bytes_in_use": 0}
    monkeypatch.setattr(snapshot, "memory_stats", lambda device: stats)
    values = {
        "zero_d": random_bits((), "bfloat16"),
        "empty": random_bits((0, 3), "float32"),
        "odd_nibbles": random_bits((7, 3), "int4"),
        "column_major": random_bits((300, 200), "float32"),
        "offloaded": random_bits((300, 200), "float32", 1),
    }
    everywhere = sharding((DEVICES,))
    state = {name: put(array, everywhere) for name, array in values.items()}
    state["column_major"] = jax.device_put(
        state["column_major"], Format(Layout((1, 0)), everywhere)
    )
    state["offloaded"] = put(values["offloaded"], everywhere.with_memory_kind(kind))
    key = jax.random.key(5)
    with weft.WeftCheckpointer() as checkpointer:
        for step in "12":  # Only the second may be copied on the device.
            checkpointer.save(tmp_path / step, state | {"key": key})
            restored = checkpointer.restore(tmp_path / step, state | {"key": key})
            assert restored["key"] == key
            for name, expected in values.items():
                assert_shards(restored[name], expected)
                assert restored[name].sharding == state[name].sharding


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
@pytest.mark.parametrize("room", [0, 1 << 40])
def test_training_donates_the_state_during_saves(tmp_path, monkeypatch, room, kind):
    stats = {"bytes_limit": room, "peak_bytes_in_use": 0}
    monkeypatch.setattr(snapshot, "memory_stats", lambda device: stats)
    on_device = sharding((DEVICES,), "a")
    home = on_device.with_memory_kind(kind)
    if kind != "device" and jax.default_backend() == "cpu":
        pytest.skip("a CPU device can't offload")
    train = jax.jit(
        lambda state: jax.tree.map(lambda x: jax.device_put(x, on_device) + 1, state),
        donate_argnums=0,
        out_shardings=home,
    )
    state = train({name: put(array, home) for name, array in VALUES.items()})
    handler, saves = weft.WeftCheckpointHandler(), []
    handler.save(tmp_path / "first", weft.WeftSave({"step": 0}))
    for step in range(1, 4):
        saves.append(handler.begin(tmp_path / str(step), weft.WeftSave(state)))
        state = train(state)
    jax.block_until_ready(state)
    for step, save in enumerate(saves, 1):
        save.run()
        expected = {name: array + step for name, array in VALUES.items()}
        jax.tree.map(assert_same, weft.open(tmp_path / str(step)).read(), expected)


def test_the_snapshot_of_an_offloaded_array_is_a_copy():
    offloaded = put(VALUES["w0"], sharding((1,), memory_kind="pinned_host")).addressable_data(0)
    taken = snapshot.Snapshot([], [Shard(0, ((0, 1024), (0, 1024)), offloaded)], 1 << 30)
    ((shard,),) = taken.stages()
    assert_same(shard.data, VALUES["w0"])
    assert not np.shares_memory(shard.data, np.asarray(offloaded))
