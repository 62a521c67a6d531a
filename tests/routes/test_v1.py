import asyncio
import dataclasses
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1

import weft_orbax as weft
from tests.fixtures.arrays import abstract, assert_same, assert_shards, put, sharding
from tests.routes.support import B, W, abstract_of, facts, no_space, pytree_restore, state, typed
from weft_orbax.v1 import WeftCheckpointableHandler, context, stats

# Orbax drops a coroutine of its own when a save is refused.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def trainer(path, made):
    keep_one = v1.training.preservation_policies.LatestN(1)
    return v1.training.Checkpointer(path, context=made, preservation_policy=keep_one)


@pytest.mark.parametrize("wait", [True, False])
def test_save_and_load(tmp_path, wait):
    where = sharding((4,), "a")
    with context() as made:
        if wait:
            v1.save(tmp_path / "c", state(), custom_metadata={"a": 1})
        else:
            tree = state()
            response = v1.save_async(tmp_path / "c", tree, custom_metadata={"a": 1})
            tree["host"][0][:] = -1
            tree["params"]["w"].delete()
            response.result()
        assert stats(made).raw_bytes == W.nbytes + B.nbytes + 48
        assert facts(v1.load(tmp_path / "c")) == facts(state())
        assert stats(made).read_bytes > 0
        moved = v1.load(tmp_path / "c", abstract_of(state(), where))
        assert v1.metadata(tmp_path / "c").custom_metadata == {"a": 1}
    assert facts(moved) == facts(state() | {"params": {"w": put(W, where), "b": put(B, where)}})
    assert_same(weft.open(tmp_path / "c/state")["params.w"], W)


@dataclasses.dataclass
class Position:
    index: int

    async def save(self, directory):
        async def write():
            (await directory.await_creation() / "index").write_text(str(self.index))

        return write()

    async def load(self, directory):
        self.index = int((directory / "index").read_text())
        return asyncio.sleep(0)


def test_checkpointables_keep_their_own_handlers(tmp_path):
    base = v1.Context()
    base.checkpointables.registry = v1.handlers.local_registry()
    base.checkpointables.registry.add(v1.handlers.JsonHandler, checkpointable_name="config")
    trees = {
        "state": state(),
        "opt": optax.chain(optax.clip(1.0), optax.adam(0.1)).init(jnp.ones(2)),
    }
    others = {"config": {"rate": 0.1}, "data": Position(5)}
    with context(base):
        v1.save_checkpointables_async(tmp_path / "c", trees | others).result()
        assert facts(v1.load_checkpointables(tmp_path / "c", abstract_of(trees))) == facts(trees)
        rest = v1.load_checkpointables(tmp_path / "c", {"config": None})
        described = v1.checkpointables_metadata(tmp_path / "c").metadata
    assert rest == {"config": {"rate": 0.1}}
    assert described["state"]["params"]["b"].dtype == B.dtype
    assert (tmp_path / "c/data/index").read_text() == "5"
    assert {root.parent.name for root in tmp_path.glob("c/*/weft.root")} == {"state", "opt"}


def test_metadata_is_stocks_and_serves_as_a_target(tmp_path):
    def described(path):
        def of(x):
            fields = [getattr(x, name, None) for name in ("shape", "dtype", "sharding")]
            return (type(x), *fields) if hasattr(x, "shape") else x

        return jax.tree.map(of, v1.metadata(path).metadata)

    tree = state() | {"key": jax.device_put(jax.random.key(0), sharding((8,)))}
    v1.save(tmp_path / "stock", state())
    expected = described(tmp_path / "stock")
    extra = {"scalars": [np.float16(2), True, b"a"]}
    with context():
        v1.save(tmp_path / "ours", state())
        assert described(tmp_path / "ours") == described(tmp_path / "stock") == expected
        v1.save(tmp_path / "more", tree | extra)
        loaded = v1.load(tmp_path / "more", v1.metadata(tmp_path / "more"))
    assert facts(loaded) == facts(tree | extra)


def test_classes_and_placeholders_as_targets(tmp_path):
    target = {
        "params": {"w": jax.ShapeDtypeStruct, "b": np.ndarray},
        "host": [..., None, float],
        "step": float,
        "name": str,
    }
    v1.save(tmp_path / "stock", state())
    expected = v1.load(tmp_path / "stock", target)
    with context():
        v1.save(tmp_path / "ours", state())
        assert facts(v1.load(tmp_path / "ours", target)) == facts(expected)


def test_a_stock_run_carries_on(tmp_path):
    with v1.training.Checkpointer(tmp_path) as run:
        run.save_checkpointables(1, {"state": state(), "ema": {"w": W}})
    made = context()
    with trainer(tmp_path, made) as run:
        assert facts(run.load_checkpointables(1)) == facts({"state": state(), "ema": {"w": W}})
        assert facts(run.load(1, abstract_of(state()))) == facts(state())
        run.save(2, state(), metrics={"loss": 0.5})
        run.save_async(3, state(), metrics={"loss": 0.25}).result()
        assert stats(made).shared_bytes >= W.nbytes
    with trainer(tmp_path, context()) as run:
        assert [step.step for step in run.checkpoints] == [3]
        assert run.metadata().metadata["params"]["w"].shape == W.shape
        assert facts(run.load()) == facts(state())
    assert_same(weft.open(tmp_path / "3/state")["params.b"], B)


def test_v0_reads_v1(tmp_path):
    with trainer(tmp_path, context()) as run:
        run.save(1, state())
    target = abstract_of(state())
    with ocp.CheckpointManager(tmp_path, handler_registry=weft.handler_registry()) as run:
        args = ocp.args.Composite(state=ocp.args.StandardRestore(target))
        assert facts(run.restore(1, args=args).state) == facts(state())
    registry = weft.handler_registry({"state": None})
    with ocp.CheckpointManager(tmp_path, handler_registry=registry) as run:
        assert facts(run.restore(1).state) == facts(state())
    with ocp.CheckpointManager(tmp_path, item_handlers={"state": typed()[0]}) as run:
        assert facts(run.restore(1).state) == facts(state())
        renamed = pytree_restore({"n": 0}, transforms={"n": ocp.Transform(original_key="step")})
        assert run.restore(1, args=ocp.args.Composite(state=renamed)).state == {"n": 7}


@pytest.mark.parametrize("route", ["handler", "type handler"])
def test_v1_reads_v0(tmp_path, route):
    choice = {"handler_registry": weft.handler_registry()}
    if route == "type handler":
        choice = {"item_handlers": {"model": typed()[0]}}
    with ocp.CheckpointManager(tmp_path, **choice) as run:
        run.save(1, args=ocp.args.Composite(model=ocp.args.PyTreeSave(state())))
    with trainer(tmp_path, context()) as run:
        assert run.checkpointables_metadata(1).metadata["model"]["params"]["w"].shape == W.shape
        assert facts(run.load(1, abstract_of(state()), checkpointable_name="model")) == facts(
            state()
        )
        assert_same(run.load_checkpointables(1)["model"]["params"]["w"], W)


def test_loading_options(tmp_path):
    where = sharding((8,), "a")
    wider = {"w": abstract(np.zeros((72, 40), np.float32), where)}
    with context():
        v1.save(tmp_path / "c", {"w": W, "b": B})
        with pytest.raises(
            weft.MismatchError, match=r"(?s)w: saved as float32\[64, 48\].*b: saved"
        ):
            v1.load_checkpointables(tmp_path / "c", {"state": wider})
    made = context()
    made.pytree.loading.partial_load = made.array.loading.enable_padding_and_truncation = True
    with made:
        assert_shards(v1.load(tmp_path / "c", wider)["w"], np.pad(W[:, :40], ((0, 8), (0, 0))))


def test_saving_options(tmp_path):
    ones, made = np.ones((256, 256), np.float32), context()
    storage = made.array.saving.storage_options
    storage.dtype = jnp.bfloat16
    made.array.saving.use_compression = False
    made.array.saving.scoped_storage_options_creator = lambda keys, _: (
        type(storage)(dtype=np.float16) if keys[0].key == "half" else None
    )
    whole = {"name": "run", "key": jax.random.key(1)}
    with made:
        v1.save(tmp_path / "c", {"x": ones, "half": ones[0], **whole})
        assert stats(made).written_bytes > ones.nbytes / 2
        loaded = v1.load(tmp_path / "c")
    cast = {"x": ones.astype(jnp.bfloat16), "half": ones[0].astype(np.float16)}
    assert facts(loaded) == facts(cast | whole)


def test_a_state_larger_than_the_snapshot(tmp_path):
    made = context()
    made.memory.transfer_concurrent_bytes = 100
    tree = {"a": W.copy(), "b": W.T.copy()}
    with made:
        response = v1.save_checkpointables_async(tmp_path / "c", {"state": tree, "ema": tree})
        tree["a"][:] = 0
        response.result()
    with trainer(tmp_path / "run", made) as run:
        run.save(1, tree)
    assert_same(weft.open(tmp_path / "c/ema")["a"], W)
    assert_same(weft.open(tmp_path / "run/1/state")["b"], W.T)


def test_a_refused_checkpointable_leaves_no_thread_waiting(tmp_path):
    before = set(threading.enumerate())
    with context(), pytest.raises(weft.UnsupportedError, match="c/state: x: .*object"):
        v1.save_checkpointables(tmp_path / "c", {"ema": {"w": W}, "state": {"x": object()}})
    assert [t for t in set(threading.enumerate()) - before if t.name == "weft"] == []
    assert not (tmp_path / "c").exists()


def test_refusals(tmp_path):
    rich, watched, unnamed = context(), context(), v1.Context()
    kind = type(rich.pytree.saving.pytree_metadata_options)
    rich.pytree.saving.pytree_metadata_options = kind(support_rich_types=True)
    watched.memory.serialization_status_callback = object()
    unnamed.checkpointables.registry = v1.handlers.local_registry().add(WeftCheckpointableHandler)
    for made, text in [(rich, "rich_types"), (watched, "callback"), (unnamed, "bound to 'state'")]:
        with made, pytest.raises(weft.UnsupportedError, match=text):
            v1.save(tmp_path / "c", {"w": W})
    assert not (tmp_path / "c").exists()
    with pytest.raises(weft.UnsupportedError, match="unknown option shares"):
        context(shares=False)
    with pytest.raises(weft.UnsupportedError, match="wasn't made by"):
        stats(v1.Context())


def test_an_inner_context_has_its_own_options(tmp_path):
    v1.save(tmp_path / "stock", {"w": W})
    with context(fingerprint="small"):
        v1.save(tmp_path / "c", {"w": W})
        with context(fingerprint="large"), pytest.raises(weft.MismatchError, match="'small'"):
            v1.load(tmp_path / "c")
        with pytest.raises(weft.MismatchError, match="has no fingerprint"):
            v1.load(tmp_path / "stock")


@pytest.mark.parametrize("failure", [OSError(28, "No space"), asyncio.CancelledError()])
def test_a_failed_write_never_commits(tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    made = context(share=False)
    run = trainer(tmp_path, made)
    run.save(1, state())
    monkeypatch.setattr(os, "writev", fail)
    with pytest.raises(weft.WeftError, match="No space|cancelled"):
        run.save(2, state())
    with made, pytest.raises(weft.WeftError, match="No space|cancelled"):
        v1.save(tmp_path / "3", state())
    assert not (tmp_path / "2").exists() and not (tmp_path / "3").exists()
    weft.open(tmp_path / "1/state").verify()


@pytest.mark.skipif(
    not hasattr(v1.training.Checkpointer, "cancel"), reason="this Orbax can't cancel"
)
def test_a_cancelled_save_never_commits(tmp_path):
    writing, go = threading.Event(), threading.Event()
    run = trainer(tmp_path, context(progress=lambda *_: (writing.set(), go.wait())))
    go.set()
    run.save(1, state())
    go.clear()
    writing.clear()
    run.save_async(2, state())
    writing.wait()
    threading.Timer(0.5, go.set).start()
    run.cancel()
    run.close()
    assert not (tmp_path / "2").exists()
    weft.open(tmp_path / "1/state").verify()


def test_a_save_that_outlasts_the_timeout_never_commits(tmp_path):
    go = threading.Event()
    made = context(progress=lambda *_: go.wait())
    made.asynchronous.timeout_secs = 1
    with made, pytest.raises(weft.AbortedError, match="timed out"):
        v1.save(tmp_path / "c", {"w": W})
    go.set()
    assert not (tmp_path / "c").exists()


def on_two_hosts(rank, path):
    tree = {"w": put(W, sharding((2, 2), "a", "b")), "host": B, "step": 1}
    # Only the process that writes the NumPy leaf has more than the snapshot holds.
    with context(snapshot_limit=8):
        v1.save_checkpointables(path / "c", {"state": tree, "ema": tree})
        moved = v1.load(path / "c", abstract_of(tree, sharding((2, 2), None, "a")))
    assert_shards(moved["w"], W)
    run = trainer(path / "run", context())
    run.save(1, tree)
    assert facts(run.load(1)) == facts(tree)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(weft.WeftError) as raised:
        if rank == 1:
            patch.setattr(os, "writev", no_space)
        run.save(2, {"w": put(-W, tree["w"].sharding)})
    return str(raised.value)


def test_two_hosts_save_load_and_fail_together(processes, tmp_path):
    errors = processes(on_two_hosts, 2, tmp_path, framework="jax")
    assert all("No space left" in error for error in errors)
    assert not (tmp_path / "run/2").exists()
    assert_same(weft.open(tmp_path / "run/1/state")["w"], W)


def test_load_and_transforms_take_what_the_handler_wrote(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run", handler_registry=weft.handler_registry()) as run:
        run.save(1, args=ocp.args.StandardSave(state()))
    with weft.WeftCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", {"old": 1})
        checkpointer.save(tmp_path / "c", state(), force=True)
    renamed = pytree_restore({"n": 0}, transforms={"n": ocp.Transform(original_key="step")})
    with context():
        for path in (tmp_path / "run/1", tmp_path / "c"):
            assert facts(v1.load(path)) == facts(state())
            assert v1.metadata(path).metadata["params"]["w"].shape == W.shape
    assert ocp.Checkpointer(typed()[0]).restore(tmp_path / "c", args=renamed) == {"n": 7}
