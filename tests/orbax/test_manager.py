import asyncio
import concurrent.futures
import errno
import gc
import os
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import weft_orbax as weft
from tests.fixtures.arrays import abstract, assert_same, assert_shards, put, random_bits, sharding

X = random_bits((64, 64), "float32")
Save, Restore = ocp.args.StandardSave, ocp.args.StandardRestore


def test_save_returns_before_the_write_and_the_state_is_then_free(manager):
    go, big = threading.Event(), random_bits((4096, 1024), "int32")
    state = {"device": put(big.copy(), sharding((8,), "a")) + 0, "host": big + 1}
    with manager({"progress": lambda *_: go.wait(60), "threads": 1}) as run:
        run.save(1, args=Save(state))
        assert not (run.directory / "1").exists()
        state["host"][...] = 0
        jax.jit(lambda x: x * 0, donate_argnums=0)(state["device"]).block_until_ready()
        go.set()
        restored = run.restore(1)
    assert_shards(restored["device"], big)
    assert_same(restored["host"], big + 1)


@pytest.mark.parametrize("asynchronous", [True, False])
def test_retention_by_metric_with_background_deletion(manager, asynchronous):
    with manager(
        max_to_keep=2,
        best_fn=lambda metrics: metrics["score"],
        enable_background_delete=True,
        enable_async_checkpointing=asynchronous,
        temporary_path_class=weft.SyncedRename,
    ) as run:
        for step, score in enumerate([5, 1, 9, 2]):
            run.save(step, args=Save({"frozen": X, "step": step}), metrics={"score": score})
    with manager() as run:
        assert sorted(run.all_steps()) == [0, 2]
        assert run.restore(2)["step"] == 2
        assert_same(run.restore(2)["frozen"], X)


def test_items_of_any_name_beside_other_handlers(manager, tmp_path):
    state = {"params": {"w": put(X, sharding((8,), "a"))}, "opt": {"mu": jnp.asarray(X)}}
    hints = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=1024), state)
    with manager({"items": {"iter": ocp.JsonCheckpointHandler()}}) as run:
        items = ocp.args.Composite(
            items=ocp.args.PyTreeSave(state, hints, ocdbt_target_data_file_size=2**20),
            ema=weft.WeftSave({"w": X}),
            iter=ocp.args.JsonSave({"position": 5}),
            config=ocp.args.JsonSave({"width": 64}),
        )
        run.save(1, args=items)
    assert_same(weft.open(tmp_path / "run/1/items")["params.w"], X)
    with manager() as run:
        everything = run.restore(1)
        assert (everything["iter"], everything["config"]) == ({"position": 5}, {"width": 64})
        assert_same(everything["ema"]["w"], X)
        target = {"params": {"w": abstract(X, sharding((2,), None, "a"))}}
        args = ocp.checkpoint_utils.construct_restore_args(target)
        subtree = ocp.args.PyTreeRestore(target, args, transforms={})
        restored = run.restore(1, args=ocp.args.Composite(items=subtree))["items"]
    assert list(restored) == ["params"]
    assert restored["params"]["w"].sharding == target["params"]["w"].sharding
    assert_shards(restored["params"]["w"], X)


def test_a_single_array_as_the_default_item(manager):
    with manager() as run:
        run.save(1, args=ocp.args.ArraySave(jnp.asarray(X)))
        assert_same(run.restore(1, args=ocp.args.ArrayRestore()), X)


def test_item_metadata_needs_no_array_data(manager, tmp_path):
    where = sharding((2, 4), ("a", "b"))
    with manager() as run:
        run.save(1, args=Save({"w": put(X, where), "n": 3}, custom_metadata={"tokens": 9}))
    with manager() as run:
        assert_shards(run.restore(1, args=Restore(run.item_metadata(1)))["w"], X)
        for file in (tmp_path / "run/1/default").glob("*.pa*"):
            file.unlink()
        metadata = run.item_metadata(1)
    assert (metadata["w"].shape, metadata["w"].dtype) == (X.shape, X.dtype)
    assert metadata["w"].sharding.to_jax_sharding() == where
    assert metadata.custom_metadata == {"tokens": 9}


def test_a_stock_run_carries_on(manager, tmp_path):
    state = {"w": put(X, sharding((8,), "a")), "step": 1}
    with ocp.CheckpointManager(tmp_path / "run") as stock:
        stock.save(1, args=Save(state))
    target = {"w": abstract(X, sharding((2,), "a")), "step": 0}
    with manager(max_to_keep=2) as run:
        assert run.item_metadata(1)["w"].shape == X.shape
        for args in (None, Restore(target), weft.WeftRestore(target)):
            restored = run.restore(1, args=args)
            assert_shards(restored["w"], X)
        run.save(2, args=Save(restored))
    assert_same(weft.open(tmp_path / "run/2/default")["w"], X)


def test_another_fingerprint_is_refused_before_any_read(manager):
    with manager({"fingerprint": "small"}) as run:
        run.save(1, args=Save({"w": X}))
        assert_same(run.restore(1)["w"], X)
    with manager({"fingerprint": "large"}) as run:
        with pytest.raises(weft.MismatchError, match="'small', expected 'large'"):
            run.restore(1)
        assert run.registry.stats.read_bytes == 0


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "failure", [OSError, asyncio.CancelledError, concurrent.futures.CancelledError]
)
def test_a_failed_write_never_commits_or_costs_the_previous_step(manager, monkeypatch, failure):
    def fail(*_):
        raise failure

    run = manager(max_to_keep=1)
    run.save(1, args=Save({"w": X}))
    run.wait_until_finished()
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", full_disk if failure is OSError else fail)
        run.save(2, args=Save({"w": X[::-1]}))
        with pytest.raises(weft.WeftError, match="run/2/default: .*(No space left|cancelled)"):
            run.wait_until_finished()
    with manager() as resumed:
        assert list(resumed.all_steps()) == [1]
        assert_same(resumed.restore(1)["w"], X)


def test_a_cancelled_future_fails_the_save(tmp_path):
    go = threading.Event()
    handler = weft.WeftCheckpointHandler(progress=lambda *_: go.wait(60))
    (future,) = asyncio.run(handler.async_save(tmp_path, weft.WeftSave({"w": X})))
    future.cancel()
    go.set()
    with pytest.raises(weft.AbortedError, match="cancelled"):
        future.result()
    with pytest.raises(weft.AbortedError, match="didn't finish"):
        handler.finalize(tmp_path)
    assert not os.listdir(tmp_path)


def test_a_refused_save_can_be_tried_again_at_once(checkpointer, tmp_path):
    for _ in range(30):
        with pytest.raises(weft.UnsupportedError):
            checkpointer.save(tmp_path / "one", {"w": object()})
    checkpointer.save(tmp_path / "one", {"w": X})
    assert_same(checkpointer.restore(tmp_path / "one")["w"], X)


def test_checkpointer_takes_a_relative_path(checkpointer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpointer.save("runs/one", {"w": X}, custom_metadata={"a": 1})
    assert_same(checkpointer.restore("runs/one")["w"], X)
    assert checkpointer.metadata("runs/one").custom_metadata == {"a": 1}
    with pytest.raises(ValueError, match="already exists"):
        checkpointer.save("runs/one", {"w": X})
    with pytest.raises(FileNotFoundError, match="runs/two"):
        checkpointer.restore("runs/two")


@pytest.mark.parametrize("first", [weft.WeftCheckpointer, ocp.StandardCheckpointer])
def test_force_keeps_the_old_checkpoint_until_the_new_is_whole(
    checkpointer, tmp_path, monkeypatch, first
):
    path = tmp_path / "one"
    with first() as earlier:
        earlier.save(path, {"w": X})
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", full_disk)
        checkpointer.save(path, {"w": X[::-1]}, force=True)
        with pytest.raises(weft.StorageError, match="No space left"):
            checkpointer.wait_until_finished()
    assert_same(checkpointer.restore(path)["w"], X)
    checkpointer.save(path, {"w": X[::-1]}, force=True)
    assert_same(checkpointer.restore(path)["w"], X[::-1])
    assert ocp.utils.is_checkpoint_finalized(path)
    assert len(os.listdir(path)) == 6


def test_pathways_is_refused(checkpointer, tmp_path, monkeypatch):
    monkeypatch.setattr(ocp.utils, "is_pathways_backend", lambda: True)
    with pytest.raises(weft.UnsupportedError, match="Pathways"):
        checkpointer.save(tmp_path / "one", {"w": X})


def new_training(nnx, mesh):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 16, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
    )
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip(1), optax.adamw(0.01)), wrt=nnx.Param)
    graph, state = nnx.split((model, optimizer))
    return graph, jax.tree.map(lambda x: jax.device_put(x, sharding(mesh, *"a"[: x.ndim])), state)


def test_a_resumed_flax_run_matches_an_uninterrupted_one(manager):
    # Flax imports JAX's internals, so it can lag behind the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, start = new_training(nnx, (8,))

    @jax.jit
    def step(state, batch):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda m: jnp.square(m(batch) - batch).mean())(model))
        return nnx.state((model, optimizer))

    def train(state, steps):
        for seed in steps:
            state = step(state, np.random.default_rng(seed).normal(size=(4, 8)).astype("f4"))
            state = jax.device_put(state, jax.tree.map(lambda x: x.sharding, start))
        return state

    def plain(state):
        typed = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
        return jax.tree.map(lambda x: jax.random.key_data(x) if typed(x) else x, state)

    halfway = train(start, range(3))
    with manager() as run:
        run.save(3, args=Save(halfway))
    with manager() as run:
        resumed = run.restore(3, args=Restore(start))
        elsewhere = run.restore(3, args=Restore(new_training(nnx, (2, 2))[1]))
    jax.tree.map(assert_same, plain(train(resumed, range(3, 6))), plain(train(start, range(6))))
    jax.tree.map(assert_same, plain(elsewhere), plain(halfway))


def test_force_replaces_a_step_with_its_items(manager, checkpointer):
    with manager() as run:
        run.save(1, args=Save({"w": X}))
    step, before = run.directory / "1", run.metadata(1).commit_timestamp_nsecs
    checkpointer.save(step, {"w": X[::-1]}, force=True)
    assert_same(checkpointer.restore(step)["w"], X[::-1])
    assert not (step / "default").exists()
    assert checkpointer.metadata(step).commit_timestamp_nsecs > before


def test_a_stock_checkpoint_is_padded_under_restore_args(checkpointer, tmp_path):
    with ocp.StandardCheckpointer() as stock:
        stock.save(tmp_path / "one", {"w": jnp.ones(2)})
    target = {"w": jnp.ones(3)}
    restore_args = ocp.checkpoint_utils.construct_restore_args(target)
    restored = checkpointer.restore(tmp_path / "one", target, restore_args, strict=False)
    assert restored["w"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failure_does_not_hold_the_snapshot(tmp_path, monkeypatch, threads):
    state, checkpointer = random_bits((4096, 2048), "int32"), weft.WeftCheckpointer(threads=threads)
    monkeypatch.setattr(os, "writev", full_disk)
    tracemalloc.start()
    try:
        checkpointer.save(tmp_path / "one", {"w": state})
        with pytest.raises(weft.StorageError) as kept:
            checkpointer.wait_until_finished()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < state.nbytes // 4, kept
    finally:
        tracemalloc.stop()


def test_a_blocked_save_ends_when_its_future_has_timed_out(tmp_path):
    handler = weft.WeftCheckpointHandler(snapshot_limit=1 << 20)
    save = handler.begin(tmp_path, Save({"w": np.ones(1 << 20)}))
    future = concurrent.futures.Future()
    future.set_exception(TimeoutError("the directory was never made"))
    waiter = threading.Thread(target=save.wait_for_release, args=(future,), daemon=True)
    waiter.start()
    waiter.join(10)
    assert not waiter.is_alive()
