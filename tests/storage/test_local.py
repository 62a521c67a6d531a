import errno
import os

import pytest

from tests.store.disk import Disk, failure
from weft_orbax.storage import open_folder


@pytest.fixture
def folder(tmp_path):
    return open_folder(tmp_path)


def test_short_writes_and_reads_are_completed(folder, monkeypatch):
    writev, preadv = os.writev, os.preadv
    monkeypatch.setattr(os, "writev", lambda fd, chunks: writev(fd, [b"".join(chunks)[:1000]]))
    monkeypatch.setattr(os, "preadv", lambda fd, into, at: preadv(fd, [into[0][:7]], at))
    chunks = [bytes([n % 256]) * 3 for n in range(2500)]
    file = folder.create("a")
    file.append(chunks)
    assert file.finish().size == 7500
    content, _ = folder.read_range("a", 7400, memoryview(bytearray(500)))
    assert content == b"".join(chunks)[7400:]


@pytest.mark.parametrize("failing", ["writev", "fsync", "replace"])
def test_a_failed_replace_leaves_the_old_content_and_nothing_else(folder, failing):
    def fail(operation, *_):
        if operation == failing:
            raise failure(errno.EIO)

    folder.replace("a", b"old")
    with (
        Disk().mounted() as disk,
        disk.hooked(before=fail),
        pytest.raises(OSError, match="Errno 5"),
    ):
        folder.replace("a", b"new")
    assert (folder.list().files, folder.read("a", 9)) == (["a"], b"old")


def test_a_replace_whose_draft_was_removed_fails(folder):
    def remove_draft(operation, *args):
        if operation == "replace":
            os.remove(args[0])

    folder.replace("a", b"old")
    with (
        Disk().mounted() as disk,
        disk.hooked(before=remove_draft),
        pytest.raises(FileNotFoundError),
    ):
        folder.replace("a", b"new")


def test_a_link_never_takes_another_files_name(folder):
    folder.replace("a", b"a")
    folder.replace("b", b"b")
    assert [folder.link(name, folder, "a") for name in "ccb"] == [True, True, False]
    assert not folder.link("d", folder, "absent")
    assert (folder.stat("a").links, folder.read("b", 9)) == (2, b"b")


def test_a_walk_follows_no_symbolic_link(folder, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/loop").symlink_to(tmp_path)
    assert list(folder.walk()) == [(folder, []), (folder.child("inner"), ["loop"])]


def test_what_is_missing_is_empty(folder):
    absent = folder.child("absent")
    absent.delete("a")
    assert (absent.list(), absent.stat("a")) == (([], []), None)


def test_a_pipe_in_a_files_place_does_not_hang_a_read(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert folder.read("pipe", 9) == b""


def test_a_folder_made_like_its_parent_is_as_open_whatever_the_umask(folder, tmp_path):
    tmp_path.chmod(0o1770)
    folder.child("shared").make(like_parent=True)
    assert (tmp_path / "shared").stat().st_mode & 0o7777 == 0o2770
