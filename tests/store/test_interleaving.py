"""Writers, readers, deletion, renames and collection, switched between storage operations."""

import contextlib
import errno
import itertools
import os
import random
import secrets
import shutil
import threading
import types

import pytest

import weft_orbax as weft
from tests.store.disk import Disk, failure
from tests.store.states import collect_fully, litter, same, state, version_at
from weft_orbax.core import known
from weft_orbax.core.read import Reader
from weft_orbax.core.store import collect, lease
from weft_orbax.core.store.layout import GRACE

SEEDS = range(int(os.environ.get("WEFT_SEEDS", "12")))
# Where a long pause matters most.
TURNING_POINTS = {
    "unlink": (".pack", ".record"),
    "replace": (".needs", "weft.root", ".marker"),
    "link": (".pack",),
}


class Lost(AssertionError):
    pass


class Scheduler:
    """Runs one actor at a time, each as if in its own process, in an order that a seed fixes."""

    def __init__(self, chance):
        self._chance = chance
        self._batons = {}
        self._failures = []

    def run(self, actors):
        threads = [threading.Thread(target=self._act, args=[actor]) for actor in actors]
        self._batons = {thread: threading.Semaphore(0) for thread in threads}
        for thread in threads:
            thread.start()
        self._pass_on()
        for thread in threads:
            thread.join()
        if self._failures:
            raise self._failures[0]

    def _act(self, actor):
        self._batons[threading.current_thread()].acquire()
        known._sightings = []
        try:
            actor()
        except BaseException as error:
            self._failures.append(error)
        del self._batons[threading.current_thread()]
        self._pass_on()

    def _pass_on(self):
        if self._batons:
            self._chance.choice(list(self._batons.values())).release()

    def switch(self):
        baton, memory = self._batons[threading.current_thread()], known._sightings
        self._pass_on()
        baton.acquire()
        known._sightings = memory

    def __call__(self, operation, *args):
        turning = str(args[-1]).endswith(TURNING_POINTS.get(operation, ()))
        if self._chance.random() < (0.5 if turning else 0.004):
            self.switch()


class World:
    def __init__(self, root, disk, delta, seed):
        self.root, self.disk, self.delta = root, disk, delta
        self.chance = random.Random(seed)
        self.scheduler = Scheduler(self.chance)
        self.committed = {}
        """The version at each path that nobody is changing."""
        self.numbers = itertools.count()
        self.done = set()

    def take(self):
        """A checkpoint for one actor to change, as (path, version)."""
        self.scheduler.switch()
        path = self.chance.choice(list(self.committed)) if self.committed else None
        return path, self.committed.pop(path, None)

    def new_path(self):
        return self.root / self.chance.choice("abc") / str(next(self.numbers))

    @contextlib.contextmanager
    def patience(self):
        """An operation may fail only if it was paused for longer than the grace period."""
        start = self.disk.now
        try:
            yield
        except (weft.AbortedError, weft.StorageError):
            if self.disk.now - start < GRACE:
                raise

    def save(self, path, previous=None):
        version = next(self.numbers)
        options = {"store_root": self.root, "delta": self.delta, "threads": 1}
        held = previous
        with self.patience():
            weft.save(path, state(version), overwrite=True, **options)
            self.done.add("overwrite" if previous else "save")
            held = version
        if held is not None:
            self.committed[path] = held
        self.expect(path, held)

    def expect(self, path, version):
        with self.disk.hooked(before=lambda *_: None):
            try:
                if version_at(path) != version:
                    raise Lost(f"{path} doesn't hold version {version}")
            except weft.CorruptError as error:
                raise Lost(str(error)) from error

    def writer(self):
        for _ in range(4):
            path, previous = self.take() if self.chance.random() < 0.25 else (None, None)
            self.save(path or self.new_path(), previous)
            self.scheduler.switch()

    def reader(self):
        for _ in range(4):
            self.scheduler.switch()
            if self.committed:
                path, version = self.chance.choice(list(self.committed.items()))
                try:
                    tree = weft.open(path, threads=1).read()
                except (weft.CorruptError, weft.NotFoundError) as error:
                    if self.committed.get(path) == version:
                        raise Lost(str(error)) from error
                else:
                    assert same(tree, state(int(tree["version"][0])))
                    self.done.add("read")

    def remover(self):
        for _ in range(8):
            path, version = self.take()
            if path:
                self.expect(path, version)
                if self.chance.random() < 0.75:
                    with self.patience():
                        self.note(weft.Store(self.root).remove(path))
                else:
                    shutil.rmtree(path)
                self.done.add("delete")

    def renamer(self):
        for _ in range(4):
            path, version = self.take()
            if path:
                (moved := self.new_path()).parent.mkdir(exist_ok=True)
                self.committed[path.rename(moved)] = version
                self.done.add("rename")

    def collector(self):
        for _ in range(3):
            with self.patience():
                self.note(weft.Store(self.root).gc())
            self.scheduler.switch()

    def note(self, collected):
        if collected.packs:
            self.done.add("collect")

    def clock(self):
        for _ in range(30):
            self.scheduler.switch()
            if self.chance.random() < 0.1:
                self.disk.outwait_grace()


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    # Nothing may depend on real time, or hold a lock across a switch.
    monkeypatch.setattr(collect, "time", types.SimpleNamespace(time=float, monotonic=float))
    for cached in vars(Reader).values():
        if hasattr(cached, "lock"):
            monkeypatch.setattr(cached, "lock", contextlib.nullcontext())

    def simulate(seed, links, delta):
        ids = random.Random(seed)
        monkeypatch.setattr(secrets, "token_hex", lambda count: ids.randbytes(count).hex())
        known._sightings = []
        root = tmp_path.resolve() / "team"
        shutil.rmtree(root, ignore_errors=True)
        with Disk(links != "no-links").mounted() as disk:
            world = World(root, disk, delta, seed)
            world.save(world.new_path())

            def before(operation, *args):
                world.scheduler(operation, *args)
                if operation == "link" and links == "some-links" and world.chance.random() < 0.5:
                    raise failure(errno.EPERM)

            with disk.hooked(before=before):
                others = [world.reader, world.remover, world.renamer, world.collector, world.clock]
                world.scheduler.run([world.writer, world.writer, *others])
            collect_fully(disk, root)
            for path, version in world.committed.items():
                world.expect(path, version)
            assert {*weft.Store(root).checkpoints()} == {*map(str, world.committed)}
            assert litter(root) == []
        return world.done

    return simulate


@pytest.mark.parametrize("linking", ["links", "no-links", "some-links"])
def test_no_interleaving_loses_a_checkpoint(simulate, linking, delta):
    done = set().union(*(simulate(seed, linking, delta) for seed in SEEDS))
    assert done == {"save", "overwrite", "read", "delete", "rename", "collect"}


def test_one_is_lost_if_writers_ignore_condemned_packs(simulate, delta, monkeypatch):
    checked = lease.condemned

    def records_only(store, files):
        return {name for name in checked(store, files) if len(name) == 16}

    monkeypatch.setattr(lease, "condemned", records_only)
    with pytest.raises(Lost, match=r"\.pack is missing"):
        for seed in range(100):
            simulate(seed, "no-links", delta)
