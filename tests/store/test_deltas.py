import os
import shutil
import tracemalloc

import numpy as np
import pytest

import weft_orbax as weft
from tests.store.states import (
    collect_fully,
    damage,
    disk_bytes,
    holds,
    nudged,
    pack_path,
    tiles,
    weights,
)
from weft_orbax.core.commit import Destination
from weft_orbax.core.options import Options


@pytest.fixture(params=["plain", "links", "no-links"])
def options(request, root, disk):
    disk.links = request.param != "no-links"
    return {"store_root": None if request.param == "plain" else root, "delta": True}


def near(step):
    return {"w": nudged(weights(0), step)}


def tile(path):
    (stored,) = tiles(path, "w")
    return stored


def test_nearby_steps_are_small_deltas_of_one_whole_tile(root, options):
    written = [weft.save(root / str(n), near(n), **options).written_bytes for n in range(6)]
    assert max(written[1:]) < 0.25 * written[0]
    assert tile(root / "0").base is None
    for step in range(1, 6):
        assert tile(root / str(step)).base == tile(root / "0")
        assert holds(root / str(step), near(step))


def test_a_delta_has_the_id_of_its_true_content(root, options):
    for step in (0, 1):
        weft.save(root / str(step), near(step), **options)
    weft.save(root / "whole", near(1), share=False)
    assert tile(root / "1").base
    assert tile(root / "1").id == tile(root / "whole").id


def test_drift_brings_a_new_whole_tile(root, options):
    values, noise = weights(0).astype(np.float32), np.random.default_rng(1)
    wholes = []
    for step in range(24):
        values = values + noise.normal(0, 0.0005, values.shape).astype(np.float32)
        tree = {"w": values.astype(weights(0).dtype)}
        weft.save(root / str(step), tree, **options)
        assert holds(root / str(step), tree)
        if (stored := tile(root / str(step))).base is None:
            wholes.append(stored)
        else:
            assert stored.base in wholes
            assert stored.length < 0.9 * stored.base.length
    assert 2 <= len(wholes) <= 12


@pytest.mark.parametrize("harm", [os.remove, damage, lambda path: damage(path, quietly=True)])
def test_a_missing_or_damaged_base_means_a_whole_tile(root, options, harm):
    weft.save(root / "0", near(0), **options)
    base = tile(root / "0")
    for path in list(root.rglob(f"*{base.pack}.pack")):
        harm(path)
        if harm is not os.remove:
            break  # The others are links to it.
    for step in (1, 2):
        weft.save(root / str(step), near(step), **options)
        assert holds(root / str(step), near(step))
    assert tile(root / "1").base is None
    assert tile(root / "2").base == tile(root / "1")


def test_a_step_stands_alone_when_the_step_of_its_base_is_deleted(root, disk, options):
    for step in range(6):
        weft.save(root / str(step), near(step), **options)
        shutil.rmtree(root / str(step - 1), ignore_errors=True)
        if options["store_root"]:
            collect_fully(disk, root)
        assert (tile(root / str(step)).base is None) == (step == 0)
        assert holds(root / str(step), near(step))


@pytest.mark.parametrize("resumed", [0, 1], ids=["from-whole", "from-delta"])
def test_deltas_go_on_after_a_resume(root, options, fresh_process, resumed):
    for step in (0, 1):
        weft.save(root / str(step), near(step), **options)
    fresh_process()
    weft.open(root / str(resumed), delta=True).read()
    weft.save(root / "2", near(2), **options)
    assert tile(root / "2").base == tile(root / "0")
    assert holds(root / "2", near(2))


def test_deltas_go_on_after_a_step_that_changed_nothing(root, options):
    for step, tree in enumerate([near(0), near(1), near(1), near(2)]):
        weft.save(root / str(step), tree, **options)
        shutil.rmtree(root / str(step - 1), ignore_errors=True)
    assert tile(root / "3").base
    assert holds(root / "3", near(2))


def test_two_runs_in_one_process_each_keep_to_their_own_bases(root, options):
    for step in range(3):
        for run, seed in (("a", 0), ("b", 10)):
            weft.save(root / run / str(step), {"w": nudged(weights(seed), step)}, **options)
    assert [tile(root / run / "2").base for run in "ab"] == [tile(root / r / "0") for r in "ab"]


def test_weights_get_deltas_beside_moments_that_do_not(root, options):
    for step in range(4):
        moments = np.random.default_rng(step).normal(size=(2, 1 << 16)).astype(np.float32)
        tree = near(step) | {"mu": moments[0], "nu": moments[1] ** 2}
        weft.save(root / str(step), tree, **options)
        assert holds(root / str(step), tree)
    assert tile(root / "3").base
    assert not any(stored.base for name in ("mu", "nu") for stored in tiles(root / "3", name))


def test_unrelated_states_cost_the_same_as_without_deltas(root, fresh_process):
    for delta in (False, True):
        fresh_process()
        for step in range(4):
            tree = {"w": weights(step), "f32": weights(step + 9).astype(np.float32) * 1.1}
            stats = weft.save(root / f"{delta}/{step}", tree, delta=delta)
            assert stats.read_bytes == 0
    assert disk_bytes(root / "True") <= 1.01 * disk_bytes(root / "False")


def test_a_save_without_the_option_takes_no_delta(root, options):
    for step in (0, 1):
        weft.save(root / str(step), near(step), **options)
    weft.save(root / "2", near(1), **options | {"delta": False})
    assert tile(root / "2").base is None


def test_slices_of_deltas_are_exact(root, options):
    first = weights(0, 1 << 22).reshape(2048, 2048)
    second = nudged(first, 1)
    weft.save(root / "0", {"w": first}, **options)
    weft.save(root / "1", {"w": second}, **options)
    assert [bool(stored.base) for stored in tiles(root / "1", "w")] == [True] * 4
    where = np.s_[1000:1100:3, 900:]
    assert weft.open(root / "1")["w"][where].tobytes() == second[where].tobytes()


def test_bases_are_read_within_the_memory_limit(root):
    block, limit = weights(0, 1 << 20), 32 << 20
    first = {str(n): np.roll(block, n) for n in range(32)}
    second = {name: np.roll(nudged(block, 1), int(name)) for name in first}
    weft.save(root / "0", first, delta=True, memory_limit=limit)
    tracemalloc.start()
    try:
        stats = weft.save(root / "1", second, delta=True, memory_limit=limit)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit < stats.read_bytes
    assert holds(root / "1", second)


def test_a_damaged_base_is_reported_by_restore_verify_and_copy(root, options):
    for step in (0, 1):
        weft.save(root / str(step), near(step), **options)
    damage(pack_path(root / "1", tile(root / "1").base))
    opened = weft.open(root / "1")
    for action in (opened.read, opened.verify, lambda: weft.Store(root).copy("1", root / "copy")):
        with pytest.raises(weft.CorruptError, match=r"w: .*\.pack is damaged"):
            action()


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"share": False}, "drop share=False"),
        ({"compression": "none"}, "saves nothing"),
    ],
)
def test_deltas_are_refused_where_they_cannot_work(root, extra, reason):
    with pytest.raises(weft.UnsupportedError, match=reason):
        weft.save(root / "0", near(0), delta=True, **extra)
    assert not root.exists()


def test_deltas_are_refused_on_a_bucket_with_no_store():
    """Making a Destination sends no request."""
    with pytest.raises(weft.UnsupportedError, match="s3://bucket/0: .*set store_root"):
        Destination("s3://bucket/0", Options(delta=True))
