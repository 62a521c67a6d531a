import os
import shutil
import subprocess

import numpy as np
import pytest

import weft_orbax as weft
from tests.store.states import (
    damage,
    disk_bytes,
    files,
    litter,
    pack_path,
    state,
    tiles,
    version_at,
    weights,
)

LOGICAL = sum(leaf.nbytes for leaf in state(0).values())


@pytest.fixture(params=["plain", "links", "no-links"])
def store(request, root, disk, delta):
    """Two runs, of which one has three steps that share."""
    disk.links = request.param != "no-links"
    options = {"store_root": None if request.param == "plain" else root, "delta": delta}
    for step in (8, 9, 10):
        weft.save(root / f"a/{step}", state(step), **options)
    weft.save(root / "b/0", state(0, family=1), **options)
    return weft.Store(root)


def data_bytes(root):
    """Of manifests and packs, as opposed to a store's bookkeeping."""
    data = [file.stat() for file in files(root) if file.suffix in (".pack", ".part", ".root")]
    return sum({status.st_ino: status.st_size for status in data}.values())


def test_checkpoints_are_listed_in_order_without_unfinished_ones(store, root):
    shutil.copytree(root / "a/8", root / "a/11.orbax-checkpoint-tmp")
    shutil.copytree(root / "a/8", root / "a/12", ignore=shutil.ignore_patterns("weft.root"))
    assert store.checkpoints() == [f"{root}/{name}" for name in ("a/8", "a/9", "a/10", "b/0")]
    assert weft.Store(root / "b").checkpoints() == [f"{root}/b/0"]


def test_usage_agrees_with_the_disk(store, root):
    subprocess.run(["cp", "-a", root / "b/0", root / "b/1"], check=True)
    subprocess.run(["cp", "-a", root / "b/0", root / "b/2"], check=True)
    usage = store.usage()
    assert [row.path for row in usage.checkpoints] == store.checkpoints()
    assert [row.logical_bytes for row in usage.checkpoints] == [LOGICAL] * 6
    assert (usage.logical_bytes, usage.stored_bytes) == (6 * LOGICAL, data_bytes(root))
    assert usage.unused_bytes == 0


def test_usage_foretells_what_each_removal_frees(store, root):
    for name in ("a/8", "b/0", "a/10", "a/9"):
        path, before = str(root / name), data_bytes(root)
        (row,) = [row for row in store.usage().checkpoints if row.path == path]
        assert weft.Store(path).usage().checkpoints == [row]
        store.remove(name)
        assert before - data_bytes(root) == row.freed_bytes <= row.stored_bytes
        assert not os.path.exists(path)
        assert all(version_at(other) is not None for other in store.checkpoints())
    assert litter(root) == []


def test_usage_reports_a_broken_checkpoint_and_goes_on(store, root):
    damage(root / "a/9/weft.root")
    os.remove(pack_path(root / "b/0", tiles(root / "b/0", "frozen")[0]))
    errors = [row.error for row in store.usage().checkpoints]
    assert errors[0] is errors[2] is None
    assert "a/9/weft.root: damaged" in errors[1]
    assert errors[3] is not None or (root / ".weft").exists()
    store.remove("a/9")
    assert not (root / "a/9").exists()


def test_a_copy_is_whole_compact_and_independent(store, root):
    out = root.parent / "deep/copy"
    stats = store.copy(root / "a/10", out)
    assert stats.written_bytes == disk_bytes(out)
    assert {file.stat().st_nlink for file in files(out)} == {1}
    assert not any(stored.base for stored in tiles(out, "tuned"))
    weft.save(root.parent / "fresh", state(10), share=False)
    assert disk_bytes(out) <= 1.001 * disk_bytes(root.parent / "fresh")
    shutil.rmtree(root)
    assert version_at(out) == 10
    assert os.listdir(out.parent) == ["copy"]


def test_a_copy_inside_the_store_keeps_nothing_of_the_original_alive(store, root):
    store.copy("b/0", root / "copy")
    store.remove("b/0")
    assert version_at(root / "copy") == 0
    assert litter(root) == []


def test_a_copy_keeps_values_metadata_and_neighbouring_files(root):
    tree = {"w": weights(0), "empty": np.zeros((0, 3)), "twin": weights(0), "note": "text"}
    weft.save(root / "0", tree, metadata={"loss": 0.5}, fingerprint="v1")
    large = np.random.default_rng(0).bytes((8 << 20) + 5)
    (root / "0/.metadata").write_bytes(b"")
    (root / "0/extra.bin").write_bytes(large)
    weft.Store(root).copy("0", root / "1")
    copy = weft.open(root / "1", fingerprint="v1")
    assert (copy.metadata, copy["note"], copy["empty"].shape) == ({"loss": 0.5}, "text", (0, 3))
    assert copy["twin"][...].tobytes() == weights(0).tobytes()
    assert (root / "1/.metadata").read_bytes() == b""
    assert (root / "1/extra.bin").read_bytes() == large


def test_a_damaged_checkpoint_is_not_copied(store, root):
    damage(pack_path(root / "b/0", tiles(root / "b/0", "frozen")[0]))
    with pytest.raises(weft.CorruptError, match=r"frozen: .*\.pack is damaged"):
        store.copy("b/0", root.parent / "out/copy")
    assert os.listdir(root.parent / "out") == []


def test_a_copy_that_was_written_wrongly_is_not_published(root, disk):
    weft.save(root / "0", state(0))

    def spoil(operation, *args):
        if (
            operation == "fsync"
            and (path := os.readlink(f"/proc/self/fd/{args[0]}"))[-4:] == "pack"
        ):
            damage(root / path)

    with disk.hooked(before=spoil), pytest.raises(weft.CorruptError, match="is damaged"):
        weft.Store(root).copy("0", root / "1")
    assert os.listdir(root) == ["0"]


def test_removal_spares_what_is_not_the_checkpoints(store, root):
    (root / "a/9/notes.txt").write_text("mine")
    (root / "a/9/.metadata").write_text("DCP's")
    shutil.copytree(root / "a/8", root / "a/9/inner")
    store.remove("a/9")
    assert sorted(os.listdir(root / "a/9")) == ["inner", "notes.txt"]
    assert version_at(root / "a/9/inner") == 8


def test_removal_spares_the_packs_of_a_copy_made_with_cp(store, root):
    subprocess.run(["cp", "-r", root / "b/0", root / "b/best"], check=True)
    store.remove("b/0")
    assert version_at(root / "b/best") == 0


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda s, r: s.remove("a"), weft.NotFoundError, "team/a: no checkpoint here"),
        (lambda s, r: s.remove(".weft/packs"), weft.NotFoundError, "no checkpoint here"),
        (lambda s, r: s.remove("../other"), weft.UnsupportedError, "other: not under"),
        (lambda s, r: s.remove(r.parent / "other"), weft.UnsupportedError, "other: not under"),
        (lambda s, r: s.copy("none", r / "c"), weft.NotFoundError, "none: no checkpoint here"),
        (lambda s, r: s.copy("a/0", r / "a"), weft.ExistsError, "team/a: not empty"),
        (lambda s, r: s.copy("a/0", r / "a/0/c"), weft.UnsupportedError, "which is being copied"),
        (lambda s, r: s.gc(grace=-1), weft.UnsupportedError, "grace must be"),
        (lambda s, r: s.gc(grace=float("nan")), weft.UnsupportedError, "grace must be"),
        (lambda s, r: weft.Store(r.parent / "other").gc(), weft.NotFoundError, "no store here"),
        (lambda s, r: weft.Store(r / "typo").usage(), weft.NotFoundError, "no such directory"),
        (lambda s, r: weft.Store(r, thread=2), weft.UnsupportedError, "unknown option thread"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(root, disk, call, error, text):
    weft.save(root / "a/0", state(0), store_root=root)
    weft.save(root.parent / "other", state(0))
    before = files(root.parent)
    with pytest.raises(error, match=text):
        call(weft.Store(root), root)
    assert files(root.parent) == before
