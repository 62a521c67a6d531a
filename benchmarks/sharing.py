"""What sharing saves in space and time: `python -m benchmarks.sharing`."""

import argparse
import contextlib
import itertools
import statistics

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp

import weft_orbax as weft
from benchmarks import harness

LAYER = (1024, 2048)
LAYER_MB = 4

_seeds = itertools.count()


def weights(shape=LAYER):
    """New bf16 values, which no earlier save holds."""
    values = np.random.default_rng(next(_seeds)).standard_normal(shape, np.float32)
    return jax.block_until_ready(jax.device_put((0.02 * values).astype(ml_dtypes.bfloat16)))


def raw_bytes(tree):
    return sum(leaf.nbytes for leaf in tree.values())


@contextlib.contextmanager
def saving(path, keep=None, stock=False, **options):
    """Gives a function that saves the next step through a CheckpointManager, and gives its time."""
    registry = None if stock else weft.handler_registry(**options)
    settings = ocp.CheckpointManagerOptions(max_to_keep=keep)
    steps = itertools.count()
    with ocp.CheckpointManager(path, options=settings, handler_registry=registry) as mngr:

        def save(tree):
            figures, step = {}, next(steps)
            with harness.timed(figures, "save"):
                mngr.save(step, args=ocp.args.StandardSave(tree))
                mngr.wait_until_finished()
                if stock:
                    harness.make_durable(path / str(step))
            return figures["save"]

        yield save


def frozen_base(layers, rounds):
    base = {f"layer{n}": weights() for n in range(layers)}
    # Rank-8 adapters on every layer: about 1% of the base.
    states = [base | {"adapters": weights((layers, 8, sum(LAYER)))} for _ in range(10)]

    def run(stock=False, in_store=False):
        with harness.scratch() as path:
            with saving(path, stock=stock, store_root=path if in_store else None) as save:
                first, second, *_ = [save(state) for state in states]
            size = harness.disk_bytes(path) / raw_bytes(states[0])
        return {"size": size, "first": first, "second": second, "gain": first / second}

    results = harness.paired(
        {"Orbax": lambda: run(stock=True), "weft": run, "weft, store": lambda: run(in_store=True)},
        rounds,
    )
    return [
        {
            "library": name,
            "ten steps / one raw state": harness.median(results, name, "size"),
            "first save, s": harness.median(results, name, "first"),
            "second save, s": harness.median(results, name, "second"),
            "first / second": harness.median(results, name, "gain"),
        }
        for name in results
    ]


def half_changing(layers):
    def run(name, in_store):
        state = {f"layer{n}": weights() for n in range(layers)}
        with harness.scratch() as path:
            with saving(path, keep=2, store_root=path if in_store else None) as save:
                for _ in range(50):
                    previous = state
                    # A shift makes new tiles at little cost.
                    state = {
                        key: np.roll(leaf, 1) if n % 2 else leaf
                        for n, (key, leaf) in enumerate(state.items())
                    }
                    save(state)
            used = harness.disk_bytes(path)
        # The live data: the distinct tiles of the two steps, written afresh.
        with harness.scratch() as path:
            weft.save(path, [previous, state], share=False)
            live = harness.disk_bytes(path)
        return {"library": name, "disk, MB": used / 1e6, "disk / live data": used / live}

    return [run("weft", False), run("weft, store", True)]


def crowded_store(layers, checkpoints, rounds):
    base = [np.asarray(weights()) for _ in range(layers)]

    def run(save):
        shift = next(_seeds)
        return {"save": save({f"layer{n}": np.roll(leaf, shift) for n, leaf in enumerate(base)})}

    with harness.scratch() as empty, harness.scratch() as full:
        for n in range(checkpoints):
            small = {str(k): np.full(64, 32 * n + k) for k in range(32)}
            weft.save(full / f"run{n // 10}/{n % 10}", small, store_root=full)
        with (
            saving(empty / "new", keep=2, store_root=empty) as to_empty,
            saving(full / "new", keep=2, store_root=full) as to_full,
        ):
            contenders = {"empty": lambda: run(to_empty), "full": lambda: run(to_full)}
            results = harness.paired(contenders, rounds)
    mean = {name: statistics.mean(r["save"] for r in results[name]) for name in results}
    return [
        {
            "checkpoints": checkpoints,
            "save to an empty store, s": harness.median(results, "empty", "save"),
            "save to this store, s": harness.median(results, "full", "save"),
            "median ratio": harness.speedup(results, "full", "empty", "save"),
            "ratio of means": mean["full"] / mean["empty"],
        }
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512, help="the size of a state")
    parser.add_argument("--checkpoints", type=int, default=1000, help="in the crowded store")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    layers = max(args.megabytes // LAYER_MB, 2)
    harness.report("sharing-frozen-base", frozen_base(layers, args.rounds))
    harness.report("sharing-half-changing", half_changing(min(layers, 32)))
    harness.report(
        "sharing-crowded-store", crowded_store(layers, args.checkpoints, 3 * args.rounds)
    )


if __name__ == "__main__":
    main()
