"""Sharing and stores under Orbax's CheckpointManager."""

import gc
import os
import shutil
import threading
import tracemalloc

import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import weft_orbax as weft
from tests.store.states import (
    disk_bytes,
    files,
    nudged,
    same,
    state,
    tiles,
    version_at,
    weights,
)
from weft_orbax.core.commit import Destination
from weft_orbax.core.leaves import host_leaf
from weft_orbax.core.options import Options
from weft_orbax.core.save import save_leaves
from weft_orbax.core.store.layout import GRACE
from weft_orbax.core.tree import flatten


def manager(path, settings=None, **options):
    chosen = ocp.CheckpointManagerOptions(**settings or {})
    registry = weft.handler_registry(**options)
    return ocp.CheckpointManager(path, options=chosen, handler_registry=registry)


def save(mngr, step, tree):
    mngr.save(step, args=ocp.args.StandardSave(tree))
    mngr.wait_until_finished()


def test_ten_steps_of_a_frozen_base_take_less_than_one_raw_state_and_a_tenth(root, delta):
    base = {f"layer{n}": weights(n, 1 << 18) for n in range(4)}
    with manager(root, delta=delta) as mngr:
        for step in range(10):
            save(mngr, step, tree := base | {"adapter": weights(50 + step, 1 << 13)})
        assert same(mngr.restore(9), tree)
    assert disk_bytes(root) < 1.1 * sum(leaf.nbytes for leaf in tree.values())


@pytest.mark.parametrize("in_store", [False, True], ids=["plain", "store"])
def test_fifty_steps_with_half_changing_take_little_more_than_the_live_data(
    root, disk, delta, in_store
):
    def tree(step):
        return {str(n): weights(n + 8 * step * (n % 2), 1 << 17) for n in range(8)}

    options = {"store_root": root if in_store else None, "delta": delta}
    with manager(root / "run", {"max_to_keep": 2}, **options) as mngr:
        for step in range(50):
            save(mngr, step, tree(step))
        assert all(same(mngr.restore(step), tree(step)) for step in (48, 49))
    weft.save(live := root.parent / "live", {"a": tree(48), "b": tree(49)}, share=False)
    assert disk_bytes(root) <= 1.25 * disk_bytes(live)


def test_a_store_stops_growing_while_the_user_does_nothing(root, disk, links, options):
    sizes = []
    with manager(root / "run", {"max_to_keep": 2}, **options) as mngr:
        for step in range(24):
            save(mngr, step, state(step, family=step))
            disk.now += 0.4 * GRACE
            sizes.append((disk_bytes(root), len(files(root))))
    assert np.all(np.max(sizes[12:], axis=0) <= 1.05 * np.max(sizes[:12], axis=0))
    assert version_at(root / "run/23/default") == 23


def test_orbaxs_clean_up_spares_a_store_at_the_managers_root(root, disk, options):
    disk.links = False
    atomicity = ocp.path.atomicity.CommitFileTemporaryPath
    settings = {"cleanup_tmp_directories": True, "temporary_path_class": atomicity}
    with manager(root, settings, **options) as mngr:
        save(mngr, 0, state(0))
    (root / "1").mkdir()
    with manager(root, settings, **options) as mngr:
        save(mngr, 2, state(2))
        assert mngr.all_steps() == [0, 2]
        assert same(mngr.restore(0), state(0))
    assert not (root / "1").exists()


def test_steps_in_orbaxs_trash_folder_are_kept(root, disk, links, options):
    with manager(root, {"max_to_keep": 1, "todelete_subdir": "trash"}, **options) as mngr:
        for step in range(3):
            save(mngr, step, state(step, family=step))
    weft.Store(root).gc(grace=0)
    assert [version_at(root / f"trash/{step}/default") for step in (0, 1)] == [0, 1]


def test_an_item_shares_though_another_began_before_their_step_was_renamed(root):
    draft = root / "0.orbax-checkpoint-tmp"
    for name, family in (("a", 0), ("b", 1)):
        to = Destination(draft / name, Options(), final=root / "0" / name)
        save_leaves(to, [host_leaf(keys, leaf) for keys, leaf in flatten(state(0, family))])
    draft.rename(root / "0")
    assert weft.save(root / "1/a", state(1)).shared_bytes


def test_deltas_restore_onto_another_mesh(root):
    def sharded(*spec):
        return NamedSharding(
            Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y")), PartitionSpec(*spec)
        )

    first = weights(0, 1 << 18).reshape(512, 512)
    with manager(root, delta=True) as mngr:
        for step, values in enumerate([first, second := nudged(first, 1)]):
            save(mngr, step, {"w": jax.device_put(values, sharded("x", "y"))})
        assert all(stored.base for stored in tiles(root / "1/default", "w"))
        target = jax.ShapeDtypeStruct(first.shape, first.dtype, sharding=sharded(None, ("x", "y")))
        assert same(mngr.restore(1, args=ocp.args.StandardRestore({"w": target})), {"w": second})


def save_on_two_hosts(rank, root, store_root):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"))
    registry = weft.handler_registry(store_root=store_root, delta=True)
    with ocp.CheckpointManager(root, handler_registry=registry) as mngr:
        for step in (0, 1):
            leaves = {"frozen": weights(0), "tuned": nudged(weights(1), step)}
            tree = {
                name: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
                for name, leaf in leaves.items()
            }
            save(mngr, step, tree)
    return registry.stats.shared_bytes


def test_hosts_share_and_their_step_is_copied_and_removed(root, processes):
    shared = processes(save_on_two_hosts, 2, root, root, framework="jax")
    assert shared == [weights(0).nbytes // 2] * 2
    assert all(stored.base for stored in tiles(root / "1/default", "tuned"))
    store = weft.Store(root)
    store.remove("0")
    store.copy("1", copy := root.parent / "copy")
    store.remove("1")
    assert {file.parent.name for file in root.glob(".weft/*/*")} == {"ids"}
    expected = {"frozen": weights(0), "tuned": nudged(weights(1), 1)}
    assert same(weft.open(copy / "default").read(), expected)


@pytest.fixture(params=[False, True], ids=["plain", "no-links"])
def run(request, root, disk, delta):
    """Two steps, each with two items of ours, one of Orbax's, and metrics."""
    disk.links = not request.param
    options = {"store_root": root if request.param else None, "delta": delta}
    with manager(root, {"best_fn": lambda metrics: metrics["loss"]}, **options) as mngr:
        for step in (0, 1):
            items = ocp.args.Composite(
                params=ocp.args.StandardSave(state(step)),
                ema=ocp.args.StandardSave(state(step, family=1)),
                data=ocp.args.JsonSave({"position": step}),
            )
            mngr.save(step, args=items, metrics={"loss": 1.0})
    return weft.Store(root)


def steps_in(path):
    with manager(path) as mngr:
        return mngr.all_steps()


def test_a_copied_step_restores_through_a_manager(run, root):
    assert run.checkpoints() == [f"{root}/{s}/{item}" for s in "01" for item in ("ema", "params")]
    run.copy("1", root.parent / "other/1")
    shutil.rmtree(root)
    wanted = ocp.args.Composite(
        params=ocp.args.StandardRestore(),
        ema=ocp.args.StandardRestore(),
        data=ocp.args.JsonRestore(),
    )
    with manager(root.parent / "other") as mngr:
        restored = mngr.restore(mngr.latest_step(), args=wanted)
    assert same(restored.params, state(1))
    assert same(restored.ema, state(1, family=1))
    assert restored.data == {"position": 1}


def test_a_step_is_removed_with_all_its_items(run, root):
    run.remove("0")
    assert not (root / "0").exists()
    assert steps_in(root) == [1]
    run.remove("1/ema")
    assert {path.name for path in (root / "1").iterdir() if path.is_dir()} == {
        "data",
        "metrics",
        "params",
    }
    assert version_at(root / "1/params") == 1


@pytest.mark.parametrize("adapter", ["handler", "type handler"])
def test_removing_a_steps_only_item_removes_the_step(root, adapter):
    stock = ocp.PyTreeCheckpointHandler(type_handler_registry=weft.type_handler_registry())
    with (
        manager(root)
        if adapter == "handler"
        else ocp.CheckpointManager(root, item_handlers=stock) as mngr
    ):
        for step in (0, 1):
            mngr.save(step, args=ocp.args.PyTreeSave(state(step)))
    weft.Store(root).remove("1/default")
    assert os.listdir(root) == ["0"]


@pytest.mark.parametrize("stray", ["notes.txt", "params/notes.txt", "evals/result.json"])
def test_a_step_with_a_users_file_in_it_is_not_removed(root, stray):
    with manager(root) as mngr:
        mngr.save(0, args=ocp.args.Composite(params=ocp.args.StandardSave(state(0))))
    (path := root / "0" / stray).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    before = files(root)
    with pytest.raises(weft.UnsupportedError, match="not part of the checkpoint"):
        weft.Store(root).remove("0")
    assert files(root) == before


@pytest.mark.parametrize("in_store", [False, True], ids=["plain", "store"])
def test_three_hundred_saves_leave_memory_threads_and_descriptors_flat(root, disk, delta, in_store):
    def gauges():
        gc.collect()
        return (
            threading.active_count(),
            psutil.Process().num_fds(),
            tracemalloc.get_traced_memory()[0],
        )

    options = {"store_root": root if in_store else None, "delta": delta}
    try:
        for step in range(300):
            tree = {"frozen": weights(0), "tuned": nudged(weights(1), step)}
            weft.save(root / str(step), tree, **options)
            shutil.rmtree(root / str(step - 2), ignore_errors=True)
            disk.now += 0.3 * GRACE
            if step == 150:
                tracemalloc.start()
            if step == 200:
                before = gauges()
        after = gauges()
    finally:
        tracemalloc.stop()
    assert after[0] <= before[0]
    assert after[1] <= before[1]
    assert after[2] - before[2] < 30_000
    assert same(weft.open(root / "299").read(), tree)
