"""JAX on an accelerator, on disk and on tmpfs, with and without the on-device snapshot."""

import argparse
import functools
from unittest import mock

import jax

from benchmarks import harness, limits, rounds, workloads
from weft_orbax.orbax import snapshot


def without_room(*arguments, **keywords):
    with mock.patch.object(snapshot, "memory_stats", lambda device: {}):
        return rounds.manager_round("weft", *arguments, **keywords)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=6.4)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    mesh = (jax.device_count(),)
    state = workloads.on_devices(workloads.layers(arguments.gigabytes), mesh)
    target = workloads.on_devices(state, mesh, abstract=True)
    runs = {who: functools.partial(rounds.manager_round, who) for who in ("stock", "weft")}
    runs["weft, no room"] = without_room
    rows = []
    for medium, cold in harness.accelerator_media():
        limits.main(f"limits-{medium}")
        targets = dict.fromkeys(["restore", *cold], target)
        contenders = {
            who: functools.partial(run, state, targets, state, cold=cold)
            for who, run in runs.items()
        }
        results = harness.paired(contenders, arguments.rounds)
        rows += [
            harness.announce(
                {"medium": medium, "figure": figure}
                | {who: harness.median(results, who, figure) for who in runs}
                | {"x stock": harness.speedup(results, "stock", "weft", figure)}
                | {"x stock, no room": harness.speedup(results, "stock", "weft, no room", figure)}
            )
            for figure in ("blocked", "save", *targets, "size")
        ]
    print(f"{jax.devices()[0].device_kind}, {rounds.raw_bytes(state) / 1e9:.2f} GB")
    harness.report("accelerator", rows)


if __name__ == "__main__":
    main()
