"""What this machine can do, to read the other figures against."""

import numpy as np
from blake3 import blake3

from benchmarks import harness

SIZE = 1 << 29


def one_round(data, room):
    figures = {}
    with harness.scratch() as path:
        with harness.timed(figures, "disk, write and sync"):
            (path / "file").write_bytes(data)
            harness.make_durable(path)
        harness.drop_cache(path)
        for name in ("disk, cold read", "page cache, read"):
            with harness.timed(figures, name), open(path / "file", "rb", buffering=0) as file:
                file.readinto(room)
    with harness.timed(figures, "memory, copy"):
        room[...] = data
    with harness.timed(figures, "BLAKE3"):
        blake3(data).digest()
    return figures


def main():
    data = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    room = np.zeros_like(data)
    results = harness.paired({"": lambda: one_round(data, room)}, 5)
    speeds = {name: SIZE / 1e9 / harness.median(results, "", name) for name in results[""][0]}
    harness.report("limits", [{"one thread": name, "GB/s": s} for name, s in speeds.items()])


if __name__ == "__main__":
    main()
