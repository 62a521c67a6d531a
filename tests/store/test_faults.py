"""A failure, and then a power cut, at each storage operation in turn."""

import contextlib
import errno
import itertools
import random
import shutil

import pytest

import weft_orbax as weft
from tests.store.disk import CHANGES, Platter, failure
from tests.store.states import collect_fully, files, litter, state, version_at
from weft_orbax.storage import open_folder


class Scene:
    """Some checkpoints, an action on them, and the versions that each may then hold."""

    def __init__(self, action, root, disk, in_store, delta):
        self.action, self.root, self.disk, self.in_store = action, root, disk, in_store
        self.options = {"store_root": root if in_store else None, "delta": delta, "threads": 1}
        self.before = {"0": None, "1": 1, "2": None}
        self.after = (
            self.before
            | {
                "save": {"2": 2},
                "overwrite": {"1": 2},
                "gc": {},
                "remove": {"1": None},
            }[action]
        )

    def set_up(self):
        shutil.rmtree(self.root, ignore_errors=True)
        for step in (0, 1):
            weft.save(self.root / str(step), state(step), **self.options)
        shutil.rmtree(self.root / "0")
        if self.action == "gc":
            weft.save(self.root / "2", state(2, family=1), **self.options)
            shutil.rmtree(self.root / "2")
            weft.Store(self.root).gc()
            self.disk.outwait_grace()

    def act(self):
        if self.action == "gc":
            weft.Store(self.root).gc()
        elif self.action == "remove":
            weft.Store(self.root).remove(self.root / "1")
        else:
            step = "2" if self.action == "save" else "1"
            weft.save(self.root / step, state(2), overwrite=True, **self.options)

    def check(self, finished):
        """Nothing is lost or half there, now or after collection, and nothing else is left."""
        found = self._versions()
        assert found in ([self.after] if finished else [self.before, self.after])
        if self.in_store:
            collect_fully(self.disk, self.root)
            assert self._versions() == found
            assert litter(self.root) == []

    def _versions(self):
        return {step: version_at(self.root / step) for step in self.before}


SCENES = [
    *((action, "plain") for action in ("save", "overwrite")),
    *itertools.product(("save", "overwrite", "gc", "remove"), ("links", "no-links")),
]


@pytest.fixture(params=SCENES, ids="-".join)
def scene(request, root, disk, delta):
    action, place = request.param
    disk.links = place != "no-links"
    return Scene(action, root, disk, place != "plain", delta)


def failing(turn, among):
    """A hook that fails the operation with this number, and a list that then names it."""
    counter, hit = itertools.count(), []

    def hook(operation, *args):
        if (among is None or operation in among) and next(counter) == turn:
            hit.append((operation, *args))
            raise failure(errno.EIO)

    return hook, hit


@pytest.mark.parametrize(
    ("moment", "among"),
    [("before", None), ("after", {"replace", "unlink", "link"})],
    ids=["before", "after"],
)
def test_a_failure_at_each_operation(scene, disk, fresh_process, moment, among):
    """An operation that fails `after` has taken effect, as one that timed out may."""
    failed = 0
    for turn in itertools.count():
        fresh_process()
        scene.set_up()
        hook, hit = failing(turn, among)
        finished = False
        with disk.hooked(**{moment: hook}), contextlib.suppress(weft.StorageError):
            scene.act()
            finished = True
        failed += not finished
        scene.check(finished)
        if not hit:
            break
    assert finished
    assert failed


def test_a_power_cut_after_each_operation(scene, disk, root, fresh_process):
    platter = Platter(root.parent)
    with disk.hooked(after=platter):
        scene.set_up()
    chance = random.Random(0)
    fates = [lambda: False, lambda: True, lambda: chance.random() < 0.5]
    # The deletions that set the scene were the user's, and have reached the disk.
    with disk.hooked(after=platter):
        open_folder(root).sync()
    images = []

    def cut(operation, *args):
        platter(operation, *args)
        if operation in CHANGES - {"writev"}:
            images.extend(i for fate in fates if (i := platter.image(fate)) not in images)

    with disk.hooked(after=cut):
        scene.act()
    last = [platter.image(fate) for fate in fates]
    for finished, group in ((False, images), (True, last)):
        for image in group:
            platter.reboot(image)
            fresh_process()
            scene.check(finished)
    assert len(images) > 5


def test_a_claimed_pack_survives_a_power_cut_though_its_linker_never_synced_it(
    disk, root, options, fresh_process
):
    platter = Platter(root.parent)
    with disk.hooked(after=platter):
        weft.save(root / "a/0", state(0), **options)
        fresh_process()

        def others_packs_are_protected(operation, *args):
            if operation == "link" and args[0].endswith(".pack"):
                raise failure(errno.EPERM)

        with disk.hooked(before=others_packs_are_protected):
            assert weft.save(root / "b/0", state(1), **options).shared_bytes
    platter.reboot(platter.image(lambda: False))
    assert version_at(root / "b/0") == 1


def test_a_failure_at_each_operation_of_a_copy(disk, root, options):
    for step in (0, 1):
        weft.save(root / str(step), state(step), **options)
    out = root.parent / "out"
    for turn in itertools.count():
        hook, hit = failing(turn, None)
        with disk.hooked(before=hook), contextlib.suppress(weft.StorageError):
            weft.Store(root, threads=1).copy("1", out / "copy")
        if not hit:
            break
        assert version_at(out / "copy") == 1 or files(out) == []
        shutil.rmtree(out, ignore_errors=True)
    assert version_at(out / "copy") == 1
    assert turn > 20
