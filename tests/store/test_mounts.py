"""What network mounts do. Every test also runs without hard links, which many of them lack."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import time

import pytest

import weft_orbax as weft
from tests.store.disk import failure
from tests.store.states import collect_fully, litter, state, version_at
from weft_orbax.core import envelope
from weft_orbax.core.store import layout, lease
from weft_orbax.core.store.layout import GRACE, Marker
from weft_orbax.storage import open_folder


@pytest.fixture
def life(root, disk, links, options, fresh_process):
    """Saves, shares, overwrites, deletes and collects, and checks the outcome."""

    def live():
        weft.save(root / "a/0", state(0), **options)
        fresh_process()
        assert weft.save(root / "b/1", state(1), **options).shared_bytes
        weft.save(root / "b/2", state(2, family=1), **options)
        weft.save(root / "b/2", state(3), overwrite=True, **options)
        shutil.rmtree(root / "a")
        for _ in range(2):
            collect_fully(disk, root)
        assert [version_at(root / "b" / step) for step in "12"] == [1, 3]
        assert litter(root) == []

    return live


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP], ids=errno.errorcode.get)
def test_no_directory_sync(life, disk, code):
    def refuse(operation, *args):
        if operation == "fsync" and stat.S_ISDIR(os.fstat(args[0]).st_mode):
            raise failure(code)

    with disk.hooked(before=refuse):
        life()


def test_stale_handles(life, disk):
    turns = itertools.count()

    def stale(operation, *args):
        by_name = {"open", "create", "stat", "scandir", "unlink", "replace", "makedirs"}
        if operation in by_name and next(turns) % 3 == 0:
            raise failure(errno.ESTALE)

    with disk.hooked(before=stale):
        life()


def test_retransmitted_requests_that_fail_on_their_own_success(life, disk, monkeypatch):
    real_open = os.open

    def open_twice(path, flags, *args, **keywords):
        if flags & os.O_CREAT:
            os.close(real_open(path, flags, *args, **keywords))
        return real_open(path, flags, *args, **keywords)

    def repeat(operation, *args):
        if operation in ("link", "replace", "unlink"):
            getattr(os, operation)(*args)

    monkeypatch.setattr(os, "open", open_twice)
    with disk.hooked(after=repeat):
        life()


@pytest.mark.parametrize("skew", [-48 * GRACE, 48 * GRACE], ids=["behind", "ahead"])
def test_a_skewed_clock(life, disk, skew):
    disk.now += skew
    life()


def test_a_host_whose_clock_is_ahead_does_not_cut_the_grace_short(root, disk, options, monkeypatch):
    disk.links = False
    weft.save(root / "0", state(0), **options)
    (root / "0").rename(root.parent / "away")
    weft.Store(root).gc()
    monkeypatch.setattr(time, "time", lambda: disk.now + 48 * GRACE)
    assert weft.Store(root).gc().waiting == 1
    assert version_at(root.parent / "away") == 0


def test_a_host_whose_clock_is_ahead_spares_another_save_to_its_directory(root, disk):
    disk.now -= 48 * GRACE
    pending = [lambda: weft.save(root, state(1), overwrite=True, share=False)]

    def meanwhile(operation, *args):
        if operation == "replace" and pending:
            pending.pop()()

    with disk.hooked(before=meanwhile):
        weft.save(root, state(0), overwrite=True, share=False)
    assert version_at(root) == 0


def serve_late_listings(disk, monkeypatch, lag=2):
    """Each listing of a folder is the one that was true `lag` listings ago."""
    history, fresh = {}, disk.scandir

    def late(path):
        with fresh(path) as entries:
            history[path] = [*history.get(path, []), entries][-lag - 1 :]
        return contextlib.nullcontext(history[path][0])

    monkeypatch.setattr(disk, "scandir", late)


def test_late_listings(root, disk, links, options, monkeypatch):
    weft.save(root / "0", state(0), **options)
    serve_late_listings(disk, monkeypatch)
    for step in range(1, 6):
        weft.save(root / str(step), state(step, family=step % 2), **options)
        weft.Store(root).gc()
        shutil.rmtree(root / str(step - 2), ignore_errors=True)
    for _ in range(3):
        collect_fully(disk, root)
    assert [version_at(root / step) for step in "45"] == [4, 5]
    assert litter(root) == []


def test_a_late_listing_does_not_hide_a_marker(root, disk, options, monkeypatch):
    disk.links = False
    weft.save(root / "0", state(0), **options)
    store = layout.existing(open_folder(root))
    serve_late_listings(disk, monkeypatch)
    store.refs.list()
    packs = [path.stem for path in root.glob(".weft/packs/*")]
    envelope.store(store.refs, f"{'0' * 16}.marker", Marker(packs))
    assert weft.save(root / "1", state(1), **options).shared_bytes == 0
    assert version_at(root / "1") == 1


def test_listings_that_never_catch_up_fail_the_save(root, disk, options, monkeypatch):
    weft.save(root / "0", state(0), **options)
    monkeypatch.setattr(lease, "_LISTING_PATIENCE", 0.05)
    serve_late_listings(disk, monkeypatch, lag=1000)
    open_folder(root / ".weft/refs").list()
    with pytest.raises(weft.StorageError, match="refs: listings don't show new files"):
        weft.save(root / "1", state(1), **options)
    assert version_at(root / "1") is None
