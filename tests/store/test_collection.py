import errno
import itertools
import os
import shutil
import types

import pytest

import weft_orbax as weft
from tests.store.disk import failure
from tests.store.states import (
    collect_fully,
    damage,
    disk_bytes,
    files,
    holds,
    litter,
    state,
    version_at,
    weights,
)
from weft_orbax.core.store import collect
from weft_orbax.core.store.layout import GRACE


@pytest.fixture
def store(root, disk, options):
    """Without links, with two steps that share nothing."""
    disk.links = False
    for step in (0, 1):
        weft.save(root / str(step), state(step, family=step), **options)
    return weft.Store(root)


def once(operation, ending, action):
    """A hook that runs `action` at the first such operation."""
    pending = [action]

    def hook(this, *args):
        if this == operation and str(args[-1]).endswith(ending) and pending:
            pending.pop()()

    return hook


def test_with_links_a_deleted_step_is_freed_at_once(root, options):
    for step in (0, 1):
        weft.save(root / str(step), state(step, family=step), **options)
    size = sum(file.stat().st_size for file in (root / "0").glob("*.pack"))
    shutil.rmtree(root / "0")
    assert weft.Store(root).usage().unused_bytes == size
    assert weft.Store(root).gc().freed_bytes == size
    assert version_at(root / "1") == 1


def test_without_links_it_is_freed_after_the_grace_period(store, root, disk):
    shutil.rmtree(root / "0")
    unused = store.usage().unused_bytes
    for wait in (5 * GRACE, 0.9 * GRACE):
        disk.now += wait
        assert ((found := store.gc()).packs, found.waiting) == (0, 1)
    disk.now += 0.2 * GRACE
    assert ((found := store.gc()).freed_bytes, found.waiting) == (unused, 0)
    assert (litter(root), version_at(root / "1")) == ([], 1)


def test_a_dry_run_foretells_and_changes_nothing(store, root):
    shutil.rmtree(root / "0")
    before = {file: file.read_bytes() for file in files(root)}
    foretold = store.gc(dry_run=True, grace=0)
    assert {file: file.read_bytes() for file in files(root)} == before
    assert store.gc(grace=0) == foretold
    assert foretold.packs


def test_a_step_that_comes_back_in_time_starts_afresh(store, root, disk):
    for _ in range(2):
        (root / "0").rename(root.parent / "away")
        assert store.gc().waiting == 1
        (root.parent / "away").rename(root / "0")
        assert store.gc().waiting == 0
        disk.outwait_grace()
    assert version_at(root / "0") == 0


def test_a_step_that_is_being_copied_back_is_left_alone(root, disk, options):
    weft.save(root / "0", state(0), **options)
    (root / "0").rename(away := root.parent / "away")
    weft.Store(root).gc()
    disk.outwait_grace()
    shutil.copytree(away, root / "0", ignore=shutil.ignore_patterns("weft.root"))
    weft.Store(root).gc()
    shutil.copy(away / "weft.root", root / "0")
    shutil.rmtree(away)
    shutil.rmtree(root / ".weft")
    assert version_at(root / "0") == 0


def test_a_step_renamed_under_a_scan_is_kept_even_with_no_grace(store, root, disk):
    with disk.hooked(before=once("scandir", "/0", lambda: (root / "0").rename(root / "2"))):
        assert store.gc(grace=0).packs == 0
    assert version_at(root / "2") == 0


def test_a_step_in_a_trash_folder_inside_the_store_is_kept(root, disk, links, options):
    weft.save(root / "run/0", state(0), **options)
    (root / ".trash").mkdir()
    (root / "run/0").rename(root / ".trash/0")
    collect_fully(disk, root)
    assert version_at(root / ".trash/0") == 0


def test_a_step_in_a_trash_folder_outside_needs_links_to_outlast_the_grace(
    root, disk, links, options
):
    weft.save(root / "run/0", state(0), **options)
    (root / "run/0").rename(trashed := root.parent / "trash")
    weft.Store(root).gc()
    assert version_at(trashed) == 0
    collect_fully(disk, root)
    if links:
        assert version_at(trashed) == 0
    else:
        with pytest.raises(weft.CorruptError, match=r"\.weft/packs/\w+\.pack is missing"):
            version_at(trashed)


def test_a_whole_store_can_be_moved(store, root, disk):
    root.rename(moved := root.parent / "moved")
    collect_fully(disk, moved)
    assert [version_at(moved / step) for step in "01"] == [0, 1]


def test_nothing_counts_as_deleted_while_a_folder_cannot_be_searched(store, root, disk):
    def refuse(operation, *args):
        if operation == "scandir" and args[0].endswith("/0"):
            raise failure(errno.EACCES)

    with disk.hooked(before=refuse):
        assert "Permission denied" in store.gc(grace=0).scan_error
    assert version_at(root / "0") == 0


def test_a_damaged_record_stops_collection_but_not_saves(store, root, options):
    for needs in root.glob(".weft/refs/*.needs"):
        damage(needs)
    with pytest.raises(weft.CorruptError, match=r"\.needs: damaged"):
        store.gc(grace=0)
    for step in (2, 3):
        weft.save(root / str(step), state(step), **options)
    assert [version_at(root / step) for step in "0123"] == [0, 1, 2, 3]


def test_a_long_save_that_makes_progress_is_left_alone(root, disk, links, options, monkeypatch):
    monkeypatch.setattr("weft_orbax.core.packs.pack_size", lambda folder: 1)
    tree = {str(n): weights(n, 1 << 21) for n in range(3)}
    waiting = []

    def crawl(operation, *args):
        if operation == "create" and args[0].endswith(("pack", "part")):
            disk.outwait_grace()
            waiting.append(weft.Store(root).gc().waiting)

    with disk.hooked(after=crawl):
        weft.save(root / "0", tree, **options)
    assert waiting == [1] * 4
    assert holds(root / "0", tree)


@pytest.mark.parametrize("pause", [("open", "weft.root"), ("replace", "weft.root")], ids="-".join)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_stalled_save_that_was_collected_fails_and_leaves_what_was_there(
    store, root, disk, options, pause, overwrite
):
    path = root / ("1" if overwrite else "2")

    def stall():
        store.gc()
        disk.now += 1.01 * GRACE
        for draft in path.glob("*.tmp"):
            os.utime(draft, (disk.now, disk.now))
        store.gc()

    with disk.hooked(before=once(*pause, stall)), pytest.raises(weft.AbortedError, match="dead"):
        weft.save(path, state(2, family=2), overwrite=True, **options)
    assert version_at(path) == (1 if overwrite else None)


def test_scans_during_a_save_do_not_count_once_it_starts_to_commit(store, root, disk, options):
    early = once("open", "2/weft.root", lambda: (store.gc(), disk.outwait_grace()))
    late = once("replace", "2/weft.root", store.gc)
    with disk.hooked(before=lambda *call: (early(*call), late(*call))):
        weft.save(root / "2", state(2, family=2), **options)
    assert version_at(root / "2") == 2


def test_no_grace_does_not_endanger_an_overwrite(store, root, disk, options):
    before, after = (once("replace", "weft.root", lambda: store.gc(grace=0)) for _ in range(2))
    with disk.hooked(before=before, after=after):
        weft.save(root / "1", state(2, family=2), overwrite=True, **options)
    assert version_at(root / "1") == 2


def test_saves_rest_after_a_slow_search(root, disk, monkeypatch):
    ticks = itertools.count(step=100)
    clock = types.SimpleNamespace(monotonic=lambda: next(ticks), time=lambda: disk.now)
    monkeypatch.setattr(collect, "time", clock)
    monkeypatch.setattr(collect, "_QUICK", 1)
    unused = []
    for step, pause in enumerate([0, 1000, 1500]):
        disk.now += pause
        shutil.rmtree(root / str(step - 1), ignore_errors=True)
        weft.save(root / str(step), state(step, family=step), store_root=root)
        unused.append(bool(weft.Store(root).usage().unused_bytes))
    assert unused == [False, True, False]


class FullDisk:
    def __init__(self, top, room):
        self.top, self.capacity = top, disk_bytes(top) + room

    def __call__(self, operation, *args):
        if operation == "writev" and disk_bytes(self.top) + sum(map(len, args[1])) > self.capacity:
            raise failure(errno.ENOSPC)


@pytest.mark.parametrize("room", [0, 2000, 100_000, 190_000])
@pytest.mark.parametrize("step", ["0", "1"], ids=["overwrite", "save"])
def test_a_save_to_a_full_disk_fails_and_gives_the_room_back(
    root, disk, links, options, monkeypatch, room, step
):
    monkeypatch.setattr("weft_orbax.core.packs.pack_size", lambda folder: 1)
    monkeypatch.setattr("weft_orbax.core.write.MAX_TILE_BYTES", 1 << 17)
    weft.save(root / "0", state(0), **options)
    before = files(root)
    with disk.hooked(before=FullDisk(root, room)), pytest.raises(weft.StorageError) as caught:
        weft.save(root / step, {str(n): weights(n) for n in (1, 2, 3)}, overwrite=True, **options)
    assert caught.value.errno == errno.ENOSPC
    assert str(root / step) in str(caught.value)
    assert (files(root), version_at(root / "0")) == (before, 0)


def test_removing_a_step_makes_room_on_a_full_disk(root, disk, links, options):
    for step in (0, 1):
        weft.save(root / str(step), state(step, family=step), **options)
    with disk.hooked(before=FullDisk(root, 5000)):
        weft.Store(root).remove("0")
        weft.save(root / "2", state(2, family=2), **options)
    assert [version_at(root / step) for step in "12"] == [1, 2]


def test_a_disk_filled_by_deleted_steps_fails_one_save_at_most(root, disk, options):
    for step in (0, 1):
        weft.save(root / str(step), state(step, family=step), **options)
    with disk.hooked(before=FullDisk(root, 5000)):
        shutil.rmtree(root / "0")
        with pytest.raises(weft.StorageError, match="No space"):
            weft.save(root / "2", state(2, family=2), **options)
        weft.save(root / "2", state(2, family=2), **options)
    assert version_at(root / "2") == 2
