"""JAX on an accelerator, on disk and on tmpfs, with and without the on-device snapshot."""

import argparse
import functools
import os
import tempfile
from unittest import mock

import jax

from benchmarks import harness, limits, rounds, workloads
from weft_orbax.orbax import snapshot


def without_room(*arguments):
    with mock.patch.object(snapshot, "memory_stats", lambda device: {}):
        return rounds.manager_round("weft", *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=6)
    values = workloads.large(parser.parse_args().gigabytes)
    mesh = (jax.device_count(),)
    targets = {"restore": workloads.on_devices(values, mesh, abstract=True)}
    arguments = workloads.on_devices(values, mesh), targets, values
    contenders = {
        who: functools.partial(rounds.manager_round, who, *arguments) for who in ("stock", "weft")
    }
    contenders["weft, no device snapshot"] = functools.partial(without_room, *arguments)
    rows = []
    for folder in (os.environ.get("WEFT_BENCH_DIR", tempfile.gettempdir()), "/dev/shm"):
        with mock.patch.dict(os.environ, WEFT_BENCH_DIR=folder):
            limits.main()
            results = harness.paired(contenders, 3)
        rows += [
            {"device": jax.devices()[0].device_kind, "folder": folder, "figure": figure}
            | {who: harness.median(results, who, figure) for who in contenders}
            | {"x stock": harness.speedup(results, "stock", "weft", figure)}
            for figure in ("blocked", "save", "restore")
        ]
    harness.report("accelerator", rows)


if __name__ == "__main__":
    main()
