"""Real processes on jax.distributed, with two devices each."""

import os
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import weft_orbax as weft
from tests.fixtures.arrays import abstract, assert_same, assert_shards, put, random_bits, sharding
from weft_orbax.core import known
from weft_orbax.core.shelf import Shelf

VALUES = {
    "rows": random_bits((1200, 240), "float32", 1),
    "grid": random_bits((240, 240), "bfloat16", 2),
    **{f"copy{i}": random_bits((240, 600), "int32", 3 + i) for i in range(12)},
    **{dtype: random_bits((24,), dtype) for dtype in ("bool", "int4", "complex64", "float8_e5m2")},
    "scalar": random_bits((), "float32"),
}
RAW = sum(values.nbytes for values in VALUES.values())


def placed(make, specs):
    mesh = (jax.process_count(), 2)
    return {k: make(v, sharding(mesh, *specs.get(k, ()))) for k, v in VALUES.items()}


def manager(path, **options):
    registry = weft.handler_registry(**options)
    keep_one = ocp.CheckpointManagerOptions(max_to_keep=1)
    return ocp.CheckpointManager(path, options=keep_one, handler_registry=registry), registry


def save(rank, path):
    state = placed(put, {"rows": [("a", "b")], "grid": ["b", "a"], "copy0": ["b"]})
    state |= {"host": np.arange(5), "step": 1}
    run, registry = manager(path)
    with run:
        run.save(0, args=ocp.args.StandardSave(state))
        run.wait_until_finished()
        first = registry.stats
        known._sightings.clear()  # As after a restart.
        run.save(
            1, args=ocp.args.StandardSave(run.restore(0, args=ocp.args.StandardRestore(state)))
        )
    assert registry.stats.shared_bytes > 0.95 * first.raw_bytes
    return first


def restore_and_save(rank, path):
    target = placed(abstract, {"rows": ["b"], "grid": ["a"], "copy1": [None, "b"]})
    run, registry = manager(path)
    with run:
        args = ocp.args.StandardRestore(target | {"host": np.arange(5) * 0, "step": 0})
        state, stats = run.restore(1, args=args), registry.stats
        for name, values in VALUES.items():
            assert state[name].sharding == target[name].sharding
            assert_shards(state[name], values)
        assert_same(state["host"], np.arange(5))
        run.save(2, args=ocp.args.StandardSave(state))
    return stats


@pytest.mark.parametrize(("writers", "readers"), [(2, 3), (4, 1), (1, 4)])
def test_another_number_of_hosts_restores(processes, tmp_path, writers, readers):
    saves = processes(save, writers, tmp_path, framework="jax")
    assert sum(stats.raw_bytes for stats in saves) == RAW + 40
    assert max(stats.raw_bytes for stats in saves) < 1.15 * RAW / writers
    stored = sum(file.stat().st_size for file in (tmp_path / "1/default").iterdir())
    assert stored < 1.01 * RAW

    restores = processes(restore_and_save, readers, tmp_path, framework="jax")
    assert sum(stats.read_bytes for stats in restores) <= 1.25 * stored
    for name, values in VALUES.items():
        assert_same(weft.open(tmp_path / "2/default")[name], values)


def save_what_differs(rank, path):
    with weft.WeftCheckpointer() as checkpointer:
        checkpointer.save(path, {name: np.full(999, rank) for name in "abcd"} | {"rank": rank})


def test_host_leaves_all_come_from_the_first_process(processes, tmp_path):
    processes(save_what_differs, 2, tmp_path / "saved", framework="jax")
    expected = {name: np.full(999, 0) for name in "abcd"} | {"rank": 0}
    np.testing.assert_equal(weft.open(tmp_path / "saved").read(), expected)


def outcome(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def fail_in_turn(rank, path):
    run, _ = manager(path / "run")
    state, outcomes = placed(put, {"rows": ["a"]}), {}

    def save_step(step, state):
        run.save(step, args=ocp.args.StandardSave(state))
        run.wait_until_finished()

    save_step(1, state)

    def no_space(*_):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(os, "writev", no_space)
        outcomes["write"] = outcome(lambda: save_step(2, state))
        with pytest.MonkeyPatch.context() as reading:
            if rank == 1:
                reading.setattr(os, "preadv", no_space)
            checkpointer = weft.WeftCheckpointer()
            outcomes["read"] = outcome(lambda: checkpointer.restore(path / "run/1/default"))

    for name, extra in [("leaf", object() if rank else 1), ("shape", np.zeros(rank + 1))]:
        outcomes[name] = outcome(lambda: checkpointer.save(path / name, state | {"x": extra}))  # noqa: B023

    small = {"x": put(VALUES["grid"], sharding((2, 2)))}
    checkpointer.save(path / "again", state)
    checkpointer.save(path / "again", small, force=True)
    once = {"x": ocp.type_handlers.SingleReplicaArrayRestoreArgs(sharding=small["x"].sharding)}
    assert_shards(checkpointer.restore(path / "again", None, once)["x"], VALUES["grid"])
    return outcomes, checkpointer.stats.raw_bytes


def test_every_process_raises_the_cause_when_one_fails(processes, tmp_path):
    outcomes, decoded = zip(*processes(fail_in_turn, 2, tmp_path, framework="jax"))
    for seen in outcomes:
        assert "No space left" in seen["write"] and "No space left" in seen["read"]
        assert "x: a value of type object" in seen["leaf"]
        assert "process 1 is saving other arrays" in seen["shape"]
    assert "process 1 failed" in outcomes[0]["write"]
    assert sum(decoded) == VALUES["grid"].nbytes
    assert not (tmp_path / "run/2").exists()
    weft.open(tmp_path / "run/1/default").verify()


def restore_without_a_target(rank, path):
    restored = weft.WeftCheckpointer().restore(path)["x"]
    return len(restored.devices()), np.asarray(restored)


def test_with_no_target_the_saved_sharding_comes_back_where_it_can(processes, saved, tmp_path):
    where, values = sharding((2, 4), "b", "a"), VALUES["rows"]
    assert saved({"x": put(values, where)})()["x"].sharding == where
    ((devices, restored),) = processes(restore_without_a_target, 1, tmp_path / "saved", devices=1)
    assert devices == 1
    assert_same(restored, values)


def lose_packs_to_a_failing_host(rank, path):
    """Process 1 fails, and removes the save's files, just as process 0 is checking on its packs."""
    lost = Shelf.lost

    def check_until_lost(shelf):
        (path / "checking").touch()
        while not (found := lost(shelf)):
            time.sleep(0.01)
        return found

    def fail_once_checking(*_):
        while not (path / "checking").exists():
            time.sleep(0.01)
        raise OSError(28, "No space left on device")

    def save():
        with weft.WeftCheckpointer() as checkpointer:
            checkpointer.save(path / "saved", placed(put, {"rows": ["a"]}))

    with pytest.MonkeyPatch.context() as patch:
        if rank:
            patch.setattr(os, "writev", fail_once_checking)
        else:
            patch.setattr(Shelf, "lost", check_until_lost)
        return outcome(save)


def test_a_host_whose_packs_were_cleaned_up_reports_the_cause(processes, tmp_path):
    outcomes = processes(lose_packs_to_a_failing_host, 2, tmp_path, framework="jax")
    assert all("No space left" in str(found) for found in outcomes), outcomes
