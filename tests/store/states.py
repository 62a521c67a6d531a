"""Seeded states, and checks of what is on disk."""

import functools
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np

import weft_orbax as weft


@functools.cache
def weights(seed, count=1 << 16):
    values = np.random.default_rng(seed).normal(0, 0.02, count).astype(ml_dtypes.bfloat16)
    values.flags.writeable = False
    return values


def nudged(values, seed, share=0.05):
    """A copy in which a share of the elements have moved by one unit in the last place."""
    moved = np.random.default_rng(seed).random(values.shape) < share
    return (values.view(np.uint16) + moved.astype(np.uint16)).view(values.dtype)


@functools.lru_cache(maxsize=256)
def state(version, family=0):
    """A frozen leaf, one that changes a little, and one that changes wholly."""
    return {
        "frozen": weights(family),
        "tuned": nudged(weights(100 + family, 1 << 13), version),
        "version": np.array([version, family]),
    }


def same(tree, expected):
    def bits(leaves):
        arrays = {name: np.asarray(leaf) for name, leaf in leaves.items()}
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}

    return bits(tree) == bits(expected)


def load(path, **options):
    """Reads without leaving this process any tiles to share."""
    return weft.open(path, share=False, threads=1, **options).read()


def holds(path, expected):
    return same(load(path), expected)


def version_at(path):
    """Which `state` is at the path, once its bits are checked. None if there is no checkpoint."""
    try:
        tree = load(path)
    except weft.NotFoundError:
        return None
    version, family = tree["version"].tolist()
    assert same(tree, state(version, family)), path
    return version


def tiles(path, name):
    checkpoint = weft.open(path)
    return [stored for _, stored in checkpoint.source.tiles(checkpoint[name].info)]


def files(top):
    return sorted(Path(folder, name) for folder, _, found in os.walk(top) for name in found)


def disk_bytes(top):
    return sum({s.st_ino: s.st_size for s in map(os.stat, files(top))}.values())


def damage(path, quietly=False):
    """Flips a bit in the middle of a file. Rot does it `quietly`, and leaves the time alone."""
    before = os.stat(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if quietly else 10**9)))


def pack_path(checkpoint, stored):
    return Path(weft.open(checkpoint).source.packs()[stored.pack].path)


def collect_fully(disk, root):
    """Collects as the defaults would, over a few hours."""
    for _ in range(3):
        weft.Store(root).gc()
        disk.outwait_grace()


def litter(root):
    """The files under a store that none of its checkpoints accounts for."""
    needed, saves, packs = set(), set(), set()
    for path in weft.Store(root).checkpoints():
        reader = weft.open(path).source
        saves.add(reader.identity)
        packs.update(reader.packs())
        needed.update(Path(path).glob(f"{reader.identity}.*"), [Path(path, "weft.root")])
    home = Path(root, ".weft")
    for record in home.glob("refs/*.record"):
        if any(save.encode() in record.read_bytes() for save in saves):
            needed.update([record, record.with_suffix(".needs")])
            needed.add(home / "index" / f"{record.stem}.tiles")
            needs = record.with_suffix(".needs").read_bytes()
            needed.update(hint for hint in home.glob("index/*.hint") if hint.stem.encode() in needs)
    needed.update(home / "packs" / f"{pack}.pack" for pack in packs)
    fixed = re.compile(r"commit_success\.txt|collected|ids/\w{16}\.id")
    return [
        str(path.relative_to(root))
        for path in files(root)
        if path not in needed and not fixed.fullmatch(str(path).removeprefix(f"{home}/"))
    ]
