"""SIGKILLs savers and collectors at random moments: `python -m tests.store.kills COUNT [SEED]`."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import weft_orbax as weft
from tests.store.disk import Disk
from tests.store.states import collect_fully, files, litter, state, version_at

SLOTS = [f"run{run}/{step}" for run in range(2) for step in range(3)]


def saver(root, options, chance, tell):
    """Saves, overwrites and removes. It tells what a slot may hold before each, and after."""
    for version in itertools.count(chance.randrange(1 << 30)):
        slot = chance.choice(SLOTS)
        if chance.random() < 0.25:
            tell("may", slot, None)
            with contextlib.suppress(weft.NotFoundError):
                weft.Store(root).remove(root / slot)
            tell("holds", slot, None)
        else:
            tell("may", slot, version)
            tree = state(version, family=version // 4 % 3)
            weft.save(root / slot, tree, overwrite=True, **options)
            tell("holds", slot, version)


def collector(root, tell):
    tell("collecting")
    while True:
        weft.Store(root).gc()


def start(work):
    """Forks `work(tell)`. Gives its pid and its messages, once it has sent the first."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            work(lambda *words: os.write(writing, f"{' '.join(map(str, words))}\n".encode()))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    messages = os.fdopen(reading)
    return pid, itertools.chain([messages.readline()], messages)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    return os.waitpid(pid, 0)[1]


def one_round(root, options, disk, chance, held):
    """Gives the number of kills, and whether they left anything to reclaim."""
    seed = random.Random(chance.random())
    children = [start(lambda tell: saver(root, options, seed, tell))]
    try:
        if options["store_root"]:
            children.append(start(lambda tell: collector(root, tell)))
    finally:
        ends = set()
        for pid, _ in chance.sample(children, len(children)):
            time.sleep(chance.uniform(0, 0.04))
            ends.add(kill(pid))
    assert ends == {signal.SIGKILL}, "a process failed before it was killed"
    allowed = {slot: {str(held[slot])} for slot in SLOTS}
    for verb, slot, version in map(str.split, children[0][1]):
        allowed[slot] = {version} | (allowed[slot] if verb == "may" else set())
    for slot in SLOTS:
        held[slot] = version_at(root / slot)
        assert str(held[slot]) in allowed[slot], (slot, held[slot], allowed[slot])
    # The next round's collector then has the dead to retire when it is killed in its turn.
    disk.outwait_grace()
    return len(children), bool(litter(root))


def series(root, count, place, delta, chance):
    options = {"store_root": None if place == "plain" else root, "delta": delta}
    held = dict.fromkeys(SLOTS) | {SLOTS[0]: 0}
    kills = messy = 0
    with Disk(links=place != "no-links").mounted() as disk:
        # A file has the real time until the disk stamps it, and mustn't look old meanwhile.
        disk.now = 1.0
        weft.save(root / SLOTS[0], state(0), **options)
        while kills < count:
            killed, left = one_round(root, options, disk, chance, held)
            kills, messy = kills + killed, messy + left
        if options["store_root"]:
            disk.now = time.time()
            collect_fully(disk, root)
            assert litter(root) == [], litter(root)
        assert {slot: version_at(root / slot) for slot in SLOTS} == held
        for slot in SLOTS:
            with contextlib.suppress(weft.NotFoundError):
                weft.Store(root).remove(root / slot)
        assert litter(root) == [], litter(root)
        assert not [file for file in files(root) if file.suffix == ".pack"]
    print(f"{place}, delta={delta}: {kills} kills; {messy} rounds left files, all reclaimed")
    return kills


def main(count, seed=0):
    chance = random.Random(seed)
    cases = list(itertools.product(("plain", "links", "no-links"), (False, True)))
    top = Path(tempfile.mkdtemp(prefix="weft-kills-")).resolve()
    try:
        each = -(-count // len(cases))
        kills = sum(series(top / str(n), each, *case, chance) for n, case in enumerate(cases))
    finally:
        shutil.rmtree(top)
    print(f"{kills} kills, and no checkpoint lost or half written")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
