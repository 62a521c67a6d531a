"""Different Unix users in one group-writable store."""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import weft_orbax as weft
from tests.store.states import collect_fully, litter, state, version_at

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

ANN, BOB, TEAM = 60001, 60002, 60000
FROZEN = state(0)["frozen"].nbytes


@pytest.fixture(params=[0o770, 0o2770, 0o1770], ids=oct)
def root(request):
    """Outside pytest's own directory, which only its owner may enter."""
    assert weft.Store  # It loads now, since the users may be barred from the source.
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, TEAM)
        os.chmod(folder, request.param)
        yield Path(folder).resolve()


@pytest.fixture
def user(fresh_process):
    @contextlib.contextmanager
    def act_as(uid, umask=0o022):
        fresh_process()
        usual = os.getgroups(), os.getegid(), os.umask(umask)
        os.setgroups([TEAM])
        os.setegid(uid)
        os.seteuid(uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(usual[1])
            os.setgroups(usual[0])
            os.umask(usual[2])

    return act_as


@pytest.mark.parametrize("umask", [0o022, 0o002], ids=oct)
def test_users_share_and_collect_for_each_other(root, disk, options, user, umask):
    with user(ANN, umask):
        weft.save(root / "ann/0", state(0), **options)
    with user(BOB, umask):
        assert weft.save(root / "bob/0", state(1), **options).shared_bytes == FROZEN
    # The kernel lets nobody link to a file that they may not write.
    writable = umask == 0o002 and root.stat().st_mode & stat.S_ISGID
    protected = Path("/proc/sys/fs/protected_hardlinks").read_text() == "1\n" and not writable
    where = weft.open(root / "bob/0").source.packs().values()
    assert any("/.weft/" in file.path for file in where) == protected
    with user(ANN, umask):
        weft.Store(root).remove("ann/0")
        collect_fully(disk, root)
    with user(BOB, umask):
        assert version_at(root / "bob/0") == 1
        shutil.rmtree(root / "bob/0")
    with user(ANN, umask):
        collect_fully(disk, root)
    assert litter(root) == []


def test_a_private_user_costs_nobody_a_checkpoint(root, disk, options, user):
    disk.links = False
    with user(ANN, 0o077):
        weft.save(root / "ann/0", state(0), **options)
    with user(BOB):
        assert weft.save(root / "bob/0", state(0), **options).shared_bytes == 0
        with pytest.raises(weft.StorageError, match="Permission denied"):
            weft.Store(root).gc(grace=0)
    assert [version_at(root / name / "0") for name in ("ann", "bob")] == [0, 0]


def test_what_a_dead_save_left_waits_for_its_owner(root, disk, options, user):
    with user(ANN):
        weft.save(root / "ann/0", state(0), **options)
        (root / "ann/0/weft.root").unlink()
    with user(BOB):
        assert weft.Store(root).gc(grace=0).waiting == 1
    with user(ANN):
        assert weft.Store(root).gc(grace=0).packs
    assert litter(root) == []
