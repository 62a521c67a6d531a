"""What this machine can do, to read the other figures against."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from blake3 import blake3

from benchmarks import harness

SIZE = 1 << 30
THREADS = 16


def write(path, data):
    with open(path, "wb", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())


def read(path, room):
    with open(path, "rb", buffering=0) as file:
        file.readinto(room)


def one_round(data, room):
    figures = {}
    with harness.scratch() as path:
        with harness.timed(figures, "disk, write and sync"):
            write(path / "file", data)
        harness.drop_cache(path)
        for name in ("disk, cold read", "page cache, read"):
            with harness.timed(figures, name):
                read(path / "file", room)
    with harness.scratch() as path, ThreadPoolExecutor(THREADS) as pool:
        files = [path / str(number) for number in range(THREADS)]
        with harness.timed(figures, f"disk, write and sync, {THREADS} threads"):
            list(pool.map(write, files, np.split(data, THREADS)))
        harness.drop_cache(path)
        with harness.timed(figures, f"disk, cold read, {THREADS} threads"):
            list(pool.map(read, files, np.split(room, THREADS)))
    with harness.timed(figures, "memory, copy"):
        room[...] = data
    with harness.timed(figures, "BLAKE3"):
        blake3(data).digest()
    return figures


def main(name="limits"):
    data = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    room = np.zeros_like(data)
    results = harness.paired({"": lambda: one_round(data, room)}, 3)
    speeds = {task: SIZE / 1e9 / harness.median(results, "", task) for task in results[""][0]}
    harness.report(name, [{"task": task, "GB/s": speed} for task, speed in speeds.items()])


if __name__ == "__main__":
    main()
