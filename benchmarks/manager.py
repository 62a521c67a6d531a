"""The headline: stock Orbax and weft_orbax through CheckpointManager, with default settings."""

import argparse
import functools
import statistics

import jax

from benchmarks import harness, rounds, workloads

STOCK, PLAIN, OURS = "stock", "stock, uncompressed", "weft"
OPERATIONS = ("save", "restore", "reshard")


def measure(name, values, devices, count):
    state = workloads.on_devices(values, (devices,))
    targets = {
        "restore": workloads.on_devices(values, (devices,), abstract=True),
        "reshard": workloads.on_devices(values, (2, 4), abstract=True),
    }
    contenders = {
        who: functools.partial(rounds.manager_round, who, state, targets, values)
        for who in (STOCK, PLAIN, OURS)
    }
    results = harness.paired(contenders, count)
    return [
        {"state": name, "devices": devices, "figure": figure}
        | {who: harness.median(results, who, figure) for who in contenders}
        | {"x stock": harness.speedup(results, STOCK, OURS, figure)}
        | {"x uncompressed": harness.speedup(results, PLAIN, OURS, figure)}
        for figure in (*OPERATIONS, "blocked", "size")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of a state's name")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    rows = []
    for name, make in workloads.MAIN.items():
        if arguments.only in name:
            values = make()
            for devices in (8, 1):
                rows += map(harness.announce, measure(name, values, devices, arguments.rounds))
    harness.report("manager", rows)
    ratios = [row["x stock"] for row in rows if row["figure"] in OPERATIONS]
    print(f"least {min(ratios):.2f}x, geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
