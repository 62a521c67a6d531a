import asyncio
import logging
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from etils import epath

import weft_orbax as weft
from tests.fixtures.arrays import abstract, assert_same, assert_shards, put, sharding
from tests.routes.support import B, W, abstract_of, facts, no_space, pytree_restore, state, typed


def saved(path, tree, **options):
    handler, ours = typed(**options)
    checkpointer = ocp.Checkpointer(handler)
    checkpointer.save(path, tree)
    return checkpointer, ours


def manager(path, **options):
    handler, ours = typed(**options)
    keep_one = ocp.CheckpointManagerOptions(max_to_keep=1)
    return ocp.CheckpointManager(path, options=keep_one, item_handlers=handler), ours


@pytest.mark.parametrize("kind", [ocp.Checkpointer, ocp.AsyncCheckpointer])
@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_round_trip_onto_another_mesh(tmp_path, kind, use_ocdbt):
    registry = weft.type_handler_registry()
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_ocdbt=use_ocdbt)
    with kind(handler) as checkpointer:
        checkpointer.save(tmp_path / "c", state())
    assert registry.handler.stats.raw_bytes == W.nbytes + B.nbytes + 48
    checkpointer, where = ocp.Checkpointer(handler), sharding((4,), "a")
    assert facts(checkpointer.restore(tmp_path / "c")) == facts(state())
    moved = checkpointer.restore(tmp_path / "c", args=pytree_restore(abstract_of(state(), where)))
    assert facts(moved) == facts(state() | {"params": {"w": put(W, where), "b": put(B, where)}})
    assert registry.handler.stats.read_bytes > 0


def test_the_other_readers_take_it(tmp_path):
    saved(tmp_path / "c", state())
    opened = weft.open(tmp_path / "c")
    opened.verify()
    assert_same(opened["params.w"], W)
    assert (opened["step"], opened["name"]) == (7, "run")
    restored = weft.WeftCheckpointer().restore(tmp_path / "c", abstract_of(state()))
    assert facts(restored) == facts(state())


def test_stock_orbax_names_what_is_missing(tmp_path):
    saved(tmp_path / "c", state())
    with pytest.raises(ValueError, match="weft_orbax"):
        ocp.PyTreeCheckpointer().restore(tmp_path / "c")


def test_leaves_that_stock_cannot_keep(tmp_path):
    tree = {
        "empty": jnp.zeros((0, 8)),
        "a.b": np.ones(2),
        "a": {"b": np.zeros(3)},
        "x/y": np.arange(2),
        "scalars": [np.True_, np.float16(3), 2j, 1 << 80, b"\0a\0"],
        "key": jax.random.key(3, impl="rbg"),
    }
    checkpointer, _ = saved(tmp_path / "c", tree)
    assert facts(checkpointer.restore(tmp_path / "c")) == facts(tree)
    described = checkpointer.metadata(tmp_path / "c").item_metadata.tree
    assert (described["a.b"].shape, described["a"]["b"].shape) == ((2,), (3,))
    with pytest.raises(weft.MismatchError, match="a.b is ambiguous"):
        checkpointer.restore(
            tmp_path / "c", args=pytree_restore({"a.b": np.ones(2)}, transforms={})
        )


def test_optax_state_and_int_keys(tmp_path):
    params = {0: jnp.arange(4.0), 1: jnp.ones(2)}
    tree = {"p": params, "opt": optax.chain(optax.clip(1.0), optax.adamw(0.1)).init(params)}
    checkpointer, _ = saved(tmp_path / "c", tree)
    restored = checkpointer.restore(tmp_path / "c", args=pytree_restore(abstract_of(tree)))
    assert facts(restored) == facts(tree)
    assert_same(checkpointer.restore(tmp_path / "c")["p"]["0"], params[0])


def test_transforms_read_only_their_inputs(tmp_path):
    x, y = np.arange(8.0, dtype=np.float32), np.ones(8, np.float32)
    checkpointer, ours = saved(tmp_path / "c", {"old": {"0": x, "1": y}, "unused": W})
    where = sharding((8,), "a")
    target = {"new": {"0": abstract(x, where), "1": abstract(y, where)}, "sum": x * 0, "kept": 3}
    transforms = {
        r"new/(\d)": ocp.Transform(original_key=r"old/\1", value_fn=lambda value: value * 2),
        "sum": ocp.RestoreTransform(
            multi_value_fn=lambda _, tree, __: np.add(tree["old"]["0"], tree["old"]["1"]),
            multi_value_fn_input_args={"nothing": ocp.RestoreArgs()},
        ),
    }
    got = checkpointer.restore(tmp_path / "c", args=pytree_restore(target, transforms=transforms))
    new = {"0": put(x * 2, where), "1": put(y * 2, where)}
    assert facts(got) == facts({"new": new, "sum": x + y, "kept": 3})
    assert ours.stats.raw_bytes == 64


@pytest.mark.parametrize("fields", [{"partial_restore": True}, {"transforms": {}}])
def test_a_subtree(tmp_path, fields):
    checkpointer, ours = saved(tmp_path / "c", state())
    wanted = {"params": {"b": state()["params"]["b"]}}
    got = checkpointer.restore(tmp_path / "c", args=pytree_restore(abstract_of(wanted), **fields))
    assert facts(got) == facts(wanted)
    assert ours.stats.raw_bytes == B.nbytes


def test_misfits_are_listed_together(tmp_path):
    checkpointer, _ = saved(tmp_path / "c", {"w": W, "b": B})
    target = {name: abstract(np.zeros(8, np.float32), sharding((8,))) for name in "wb"}
    with pytest.raises(weft.MismatchError, match=r"(?s)b: saved as bfloat16\[48\].*w: saved as"):
        checkpointer.restore(tmp_path / "c", args=pytree_restore(target))


def test_a_stock_step_resumes_and_later_steps_share(tmp_path):
    tree = state() | {"key": jax.random.key(1)}
    with ocp.CheckpointManager(tmp_path) as run:
        run.save(1, args=ocp.args.PyTreeSave(tree))
    run, ours = manager(tmp_path)
    with run:
        assert run.item_metadata(1).tree["params"]["w"].shape == W.shape
        assert facts(run.restore(1)) == facts(tree)
        assert facts(run.restore(1, args=pytree_restore(tree))) == facts(tree)
        for step in (2, 3):
            run.save(step, args=ocp.args.PyTreeSave(tree))
            run.wait_until_finished()
        assert ours.stats.shared_bytes >= W.nbytes
    assert os.listdir(tmp_path) == ["3"]
    assert_same(weft.open(tmp_path / "3/default")["params.w"], W)


@pytest.mark.parametrize("args", [ocp.args.PyTreeRestore(), pytree_restore({"x": np.zeros(2)})])
def test_fingerprints(tmp_path, args):
    saved(tmp_path / "ours", {"x": np.ones(2)}, fingerprint="small")
    ocp.PyTreeCheckpointer().save(tmp_path / "stock", {"x": np.ones(2)})
    checkpointer = ocp.Checkpointer(typed(fingerprint="large")[0])
    with pytest.raises(weft.MismatchError, match="'small', expected 'large'"):
        checkpointer.restore(tmp_path / "ours", args=args)
    with pytest.raises(weft.MismatchError, match="has no fingerprint"):
        checkpointer.restore(tmp_path / "stock", args=args)


@pytest.mark.parametrize("failure", [OSError(28, "No space"), asyncio.CancelledError()])
def test_a_failed_write_never_commits(tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    run, _ = manager(tmp_path, share=False)
    run.save(1, args=ocp.args.PyTreeSave(state()))
    run.wait_until_finished()
    monkeypatch.setattr(os, "writev", fail)
    with pytest.raises(weft.WeftError, match="No space|cancelled"):
        run.save(2, args=ocp.args.PyTreeSave(state()))
        run.wait_until_finished()
    assert not (tmp_path / "2").exists()
    weft.open(tmp_path / "1/default").verify()


@pytest.mark.skipif(not hasattr(ocp.CheckpointManager, "cancel"), reason="this Orbax can't cancel")
def test_a_cancelled_save_never_commits(tmp_path):
    writing, go = threading.Event(), threading.Event()
    run, _ = manager(tmp_path, progress=lambda *_: (writing.set(), go.wait()))
    go.set()
    run.save(1, args=ocp.args.PyTreeSave(state()))
    run.wait_until_finished()
    go.clear()
    writing.clear()
    run.save(2, args=ocp.args.PyTreeSave(state()))
    writing.wait()
    threading.Timer(0.5, go.set).start()
    run.cancel()
    run.close()
    assert not (tmp_path / "2").exists()
    weft.open(tmp_path / "1/default").verify()


def test_one_instance_saves_to_a_path_again(tmp_path):
    handler, directory = typed()[0], epath.Path(tmp_path)
    for step in (1, 2):
        handler.save(directory, {"step": step})
    assert handler.restore(directory) == {"step": 2}


def test_two_instances_in_one_registry_are_refused(tmp_path):
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, weft.WeftTypeHandler()), (int, weft.WeftTypeHandler())
    )
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))
    with pytest.raises(weft.UnsupportedError, match="c: step: .*one instance"):
        checkpointer.save(tmp_path / "c", {"a": W, "step": 1})
    assert not (tmp_path / "c").exists()


def register_globally(rank, path):
    tree = {"w": put(W, sharding((2,), "a")), "key": jax.random.key(1), "n": 3, "host": B}
    early = ocp.StandardCheckpointer()
    early.save(path / "stock", tree)
    early.wait_until_finished()
    warnings = []
    logging.getLogger("absl").addHandler(listener := logging.Handler(logging.WARNING))
    listener.emit = warnings.append
    weft.register_type_handlers(fingerprint="replaced by the next call")
    ours = weft.register_type_handlers(compression="none")
    assert not warnings

    for name, checkpointer in [("early", early), ("late", ocp.StandardCheckpointer())]:
        checkpointer.save(path / name, tree)
        checkpointer.wait_until_finished()
        assert ours.stats.raw_bytes == W.nbytes + B.nbytes + 8
        assert_same(weft.open(path / name)["w"], W)
        for source in (name, "stock"):
            for target in (None, tree, abstract_of(tree)):
                assert facts(checkpointer.restore(path / source, target)) == facts(tree)
    assert facts(weft.WeftCheckpointer().restore(path / "stock", tree)) == facts(tree)

    items = {"state": ocp.args.StandardSave(tree), "one": ocp.args.ArraySave(W)}
    with ocp.CheckpointManager(path / "run") as run:
        run.save(1, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"a": 1})))
        run.wait_until_finished()
        assert facts(dict(run.restore(1))) == facts({"state": tree, "one": W, "notes": {"a": 1}})
    return weft.open(path / "run/1/state")["n"]


def test_registering_globally(processes, tmp_path):
    assert processes(register_globally, 1, tmp_path) == [3]


def on_two_hosts(rank, path):
    tree = {"w": put(W, sharding((2, 2), "a", "b")), "host": B, "step": 1}
    run, ours = manager(path)
    run.save(1, args=ocp.args.PyTreeSave(tree))
    run.wait_until_finished()
    raw = ours.stats.raw_bytes
    args = pytree_restore(
        {"moved": abstract(W, sharding((2, 2), None, "a"))},
        transforms={"moved": ocp.Transform(original_key="w")},
    )
    assert_shards(run.restore(1, args=args)["moved"], W)
    assert facts(run.restore(1)) == facts(tree)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(weft.WeftError) as raised:
        if rank == 1:
            patch.setattr(os, "writev", no_space)
        run.save(2, args=ocp.args.PyTreeSave({"w": put(-W, tree["w"].sharding)}))
        run.wait_until_finished()
    return raw, str(raised.value)


def test_two_hosts_save_transform_and_fail_together(processes, tmp_path):
    raws, errors = zip(*processes(on_two_hosts, 2, tmp_path, framework="jax"))
    assert sum(raws) == W.nbytes + B.nbytes and min(raws) >= W.nbytes / 2
    assert all("No space left" in error for error in errors), "\n".join(errors)
    assert not (tmp_path / "2").exists()
    assert_same(weft.open(tmp_path / "1/default")["w"], W)
