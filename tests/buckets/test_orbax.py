import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_equal

import weft_orbax as weft

COMMIT_FILE = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)


def sharding(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec(*axes))


def by_rows(state):
    return jax.device_put(state, sharding("x"))


def by_last_axis(state):
    def target(array):
        last = sharding(*[None] * (array.ndim - 1), "x")
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=last)

    return jax.tree.map(target, state)


def manager(url, settings=(), **options):
    atomicity = COMMIT_FILE if url.startswith("s3:") else None
    return ocp.CheckpointManager(
        url,
        options=ocp.CheckpointManagerOptions(atomicity_options=atomicity, **dict(settings)),
        handler_registry=weft.handler_registry(**options),
    )


def at_step(state, step):
    return state | {"b": state["b"] + step}


@pytest.mark.parametrize("in_store", [False, True])
def test_a_run_keeps_its_last_steps_and_resumes(bucket, state, objects, in_store):
    settings = {"max_to_keep": 2, "cleanup_tmp_directories": True}
    options = {"store_root": bucket} if in_store else {}
    for steps in ([1, 2, 3], [4]):
        with manager(bucket, settings, **options) as run:
            for step in steps:
                run.save(step, args=ocp.args.StandardSave(by_rows(at_step(state, step))))
    tops = {url[len(bucket) :].split("/")[1] for url in objects(bucket)}
    assert tops - {".weft"} == {"3", "4"}
    with manager(bucket, settings) as run:
        assert run.all_steps() == [3, 4]
        assert run.item_metadata(4)["w"].shape == state["w"].shape
        for step in (3, 4):
            restored = run.restore(step, args=ocp.args.StandardRestore(by_last_axis(state)))
            assert_equal(jax.device_get(restored), at_step(state, step))
    copies = sum(objects(bucket, ".pack").values()) / state["w"].nbytes
    assert copies < 1 if in_store else copies > 1.5


def test_a_failed_step_is_not_committed_and_can_be_saved_again(bucket, state):
    def interrupt(done, total):
        raise RuntimeError("preempted")

    with manager(bucket) as run:
        run.save(1, args=ocp.args.StandardSave(state))
    failing = manager(bucket, {"max_to_keep": 1}, progress=interrupt)
    with pytest.raises(RuntimeError, match="preempted"):
        failing.save(2, args=ocp.args.StandardSave(state))
        failing.wait_until_finished()
    failing.close()
    with manager(bucket) as run:
        assert run.all_steps() == [1]
        run.save(2, args=ocp.args.StandardSave(at_step(state, 2)))
        run.wait_until_finished()
        assert_equal(run.restore(2), at_step(state, 2))


def test_s3_needs_a_commit_file(s3, state):
    # Otherwise Orbax commits by renaming a directory, and S3 has none.
    with (
        pytest.raises(weft.UnsupportedError, match="COMMIT_FILE"),
        ocp.CheckpointManager(s3, handler_registry=weft.handler_registry()) as run,
    ):
        run.save(1, args=ocp.args.StandardSave(state))
    with manager(s3) as run:
        assert run.all_steps() == []


def test_a_stock_run_on_gcs_resumes(gs, state):
    with ocp.CheckpointManager(gs) as stock:
        stock.save(1, args=ocp.args.StandardSave(by_rows(state)))
    with manager(gs) as run:
        restored = run.restore(1, args=ocp.args.StandardRestore(by_last_axis(state)))
    assert_equal(jax.device_get(restored), state)


def test_checkpointer(bucket, state, objects):
    url = f"{bucket}/final"
    with weft.WeftCheckpointer() as checkpointer:
        checkpointer.save(url, by_rows(state))
        with pytest.raises(weft.ExistsError):
            checkpointer.save(url, state)
        old = objects(url, ".pack")
        checkpointer.save(url, by_rows(at_step(state, 1)), force=True, custom_metadata={"n": 1})
        restored = checkpointer.restore(url, by_last_axis(state))
        assert checkpointer.metadata(url).custom_metadata == {"n": 1}
    assert_equal(jax.device_get(restored), at_step(state, 1))
    assert not old.keys() & objects(url, ".pack")


def test_checkpointer_sees_past_a_cached_listing(bucket, state):
    weft.save(f"{bucket}/1", state)
    assert [path.name for path in epath.Path(bucket).iterdir()] == ["1"]
    weft.save(f"{bucket}/2", state)
    with weft.WeftCheckpointer() as checkpointer, pytest.raises(weft.ExistsError):
        checkpointer.save(f"{bucket}/2", state)


def save_from_two_hosts(rank, url, state):
    rows = jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding("x"), x.__getitem__), state
    )
    with manager(url, {"max_to_keep": 1}, store_root=url) as run:
        for step in (1, 2):
            run.save(step, args=ocp.args.StandardSave(rows))
        run.wait_until_finished()
        restored = run.restore(2, args=ocp.args.StandardRestore(by_last_axis(state)))
    return np.hstack([shard.data for shard in restored["w"].addressable_shards])


def test_two_hosts(bucket, state, processes):
    halves = processes(save_from_two_hosts, 2, bucket, state, framework="jax")
    assert_equal(np.hstack(halves), state["w"])
    assert weft.Store(bucket).checkpoints() == [f"{bucket}/2/default"]
