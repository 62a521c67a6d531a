import errno
import os
import shutil
import subprocess

import numpy as np
import pytest

import weft_orbax as weft
from tests.store.disk import failure
from tests.store.states import (
    damage,
    disk_bytes,
    files,
    holds,
    pack_path,
    same,
    state,
    tiles,
    version_at,
    weights,
)

FROZEN = state(0)["frozen"].nbytes


@pytest.fixture(params=[False, True], ids=["plain", "store"])
def anywhere(request, root, delta):
    """Options for a plain run directory, and for a store."""
    return {"store_root": root if request.param else None, "delta": delta}


def test_an_unchanged_tile_is_not_written_again(root, anywhere):
    first = weft.save(root / "0", state(0), **anywhere)
    second = weft.save(root / "1", state(1), **anywhere)
    assert (first.shared_bytes, second.shared_bytes) == (0, FROZEN)
    assert second.written_bytes < first.written_bytes / 5
    assert [version_at(root / step) for step in "01"] == [0, 1]


def test_share_false_makes_independent_files(root):
    for step in (0, 1):
        assert weft.save(root / str(step), state(step), share=False).shared_bytes == 0
    assert {file.stat().st_nlink for file in files(root)} == {1}


@pytest.mark.parametrize("command", [["cp", "-r"], ["mv"]], ids=["cp", "mv"])
def test_a_step_taken_out_outlives_its_run(root, anywhere, command):
    for step in range(3):
        weft.save(root / str(step), state(step), **anywhere)
    subprocess.run([*command, root / "2", root.parent / "kept"], check=True)
    shutil.rmtree(root)
    assert version_at(root.parent / "kept") == 2


def test_sharing_resumes_after_a_restore(root, delta, fresh_process):
    weft.save(root / "0", state(0), delta=delta)
    fresh_process()
    assert weft.save(root / "1", state(1), delta=delta).shared_bytes == 0
    fresh_process()
    weft.open(root / "1", delta=delta).read()
    assert weft.save(root / "2", state(2), delta=delta).shared_bytes == FROZEN
    assert version_at(root / "2") == 2


def test_tiles_are_written_again_where_links_fail(root, disk, delta):
    disk.links = False
    weft.save(root / "0", state(0), delta=delta)
    assert weft.save(root / "1", state(1), delta=delta).shared_bytes == 0
    shutil.rmtree(root / "0")
    assert version_at(root / "1") == 1


def test_a_run_shares_though_its_process_also_saves_to_another_disk(root, disk):
    def across_disks(operation, *args):
        if operation == "link" and ("/near/" in args[0]) != ("/near/" in args[1]):
            raise failure(errno.EXDEV)

    with disk.hooked(before=across_disks):
        shared = [
            weft.save(root / run / str(step), state(step)).shared_bytes
            for step in range(2)
            for run in ("near", "far")
        ]
    assert shared == [0, 0, FROZEN, FROZEN]


def save_one(rank, root, delta):
    return weft.save(root / f"run{rank}/0", state(rank + 1), store_root=root, delta=delta)


def test_processes_share_through_a_store(root, delta, processes):
    weft.save(root / "base", state(0), store_root=root, delta=delta)
    assert [stats.shared_bytes for stats in processes(save_one, 2, root, delta)] == [FROZEN] * 2
    shutil.rmtree(root / "base")
    weft.Store(root).gc(grace=0)
    assert [version_at(root / f"run{rank}/0") for rank in (0, 1)] == [1, 2]


def test_a_step_gets_its_own_link_though_the_step_it_shares_with_has_just_gone(root, disk, options):
    weft.save(root / "0", state(0), **options)

    def delete_before_linking(operation, *args):
        if operation == "link" and args[0].endswith(".pack"):
            shutil.rmtree(root / "0", ignore_errors=True)

    with disk.hooked(before=delete_before_linking):
        assert weft.save(root / "1", state(1), **options).shared_bytes == FROZEN
    shutil.rmtree(root / ".weft")
    assert version_at(root / "1") == 1


@pytest.mark.parametrize("harm", [damage, os.remove, lambda path: os.truncate(path, 100)])
def test_damage_is_not_inherited(root, anywhere, links, harm):
    weft.save(root / "0", state(0), **anywhere)
    harm(pack_path(root / "0", tiles(root / "0", "frozen")[0]))
    weft.save(root / "1", state(0), **anywhere)
    assert version_at(root / "1") == 0


def test_silent_rot_is_not_inherited_by_another_process(root, options, links, fresh_process):
    weft.save(root / "0", state(0), **options)
    damage(pack_path(root / "0", tiles(root / "0", "frozen")[0]), quietly=True)
    fresh_process()
    weft.save(root / "1", state(0), **options)
    assert version_at(root / "1") == 0


def test_silent_rot_is_not_inherited_once_verify_has_found_it(root, anywhere, links):
    weft.save(root / "0", state(0), **anywhere)
    damage(pack_path(root / "0", tiles(root / "0", "frozen")[0]), quietly=True)
    with pytest.raises(weft.CorruptError, match="frozen"):
        weft.open(root / "0").verify()
    weft.save(root / "1", state(0), **anywhere)
    assert version_at(root / "1") == 0


@pytest.mark.parametrize("layout", ["{}", "{}/model_2", "step-{}/state"])
def test_a_step_pins_little_that_is_dead(root, disk, delta, layout):
    """One leaf after another starts to change, so every pack dies by degrees."""
    for step in range(12):
        tree = {str(n): weights(n + 100 * step * (n < step), 1 << 14) for n in range(12)}
        weft.save(path := root / layout.format(step), tree, delta=delta)
        weft.save(alone := root.parent / f"alone{step}", tree, share=False)
        assert disk_bytes(path) <= 1.17 * disk_bytes(alone)
        assert holds(path, tree)


def test_a_pack_that_another_run_keeps_is_shared_however_dead(root, links, options, fresh_process):
    weft.save(root / "base/0", {"kept": weights(0), "dropped": weights(1, 1 << 18)}, **options)
    fresh_process()
    for step in range(3):
        tree = {"kept": weights(0), "own": np.full(8, step)}
        assert weft.save(root / f"tuned/{step}", tree, **options).shared_bytes == FROZEN
        assert holds(root / f"tuned/{step}", tree)


def test_a_reader_caught_by_an_overwrite_raises(root, anywhere):
    weft.save(root / "latest", state(0), **anywhere)
    opened = weft.open(root / "latest")
    weft.save(root / "latest", state(1, family=1), overwrite=True, **anywhere)
    with pytest.raises(weft.CorruptError, match="replaced while it was being read"):
        opened.read()
    assert same(weft.open(root / "latest").read(), state(1, family=1))


def test_a_store_refuses_checkpoints_that_it_could_not_find(root):
    with pytest.raises(weft.UnsupportedError, match="not under store_root"):
        weft.save(root.parent / "elsewhere", state(0), store_root=root)
    with pytest.raises(weft.UnsupportedError, match="not under store_root"):
        weft.save(root / ".weft/packs/0", state(0), store_root=root)
    weft.save(root / "0", state(0), store_root=root)
    with pytest.raises(weft.UnsupportedError, match="stores don't nest"):
        weft.save(root / "inner/0", state(0), store_root=root / "inner")


def test_a_save_makes_no_more_requests_in_a_large_store(root, disk):
    def requests(step):
        made = []
        with disk.hooked(before=lambda operation, *_: made.append(operation)):
            weft.save(root / str(step), {"w": weights(step, 64)}, store_root=root)
        return len(made)

    counts = [requests(step) for step in range(150)]
    assert np.median(counts[-30:]) == np.median(counts[50:80])
    assert np.mean(counts) <= 3 * counts[1]
