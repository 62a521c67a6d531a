"""Eight checkpoints, five steps apart, of SmolLM2's fine-tuning: stock, ZipNN and delta=True."""

import functools
import importlib.util

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp

import weft_orbax as weft
from benchmarks import harness, rounds, smollm, workloads

REGISTRIES = {
    "stock": lambda: None,
    "weft": lambda: weft.handler_registry(),
    "delta": lambda: weft.handler_registry(delta=True),
}


def run_round(contender, series):
    """Times are for all the steps together."""
    totals, figures = {"save": 0.0, "restore": 0.0}, {}
    target = workloads.on_devices(series[0], (8,), abstract=True)
    with (
        harness.scratch() as path,
        ocp.CheckpointManager(path, handler_registry=REGISTRIES[contender]()) as run,
    ):
        for step, values in enumerate(series):
            state = workloads.on_devices(values, (8,))
            with harness.timed(figures, "save", rounds.raw_bytes(values)):
                run.save(step, args=ocp.args.StandardSave(state))
                run.wait_until_finished()
                harness.make_durable(path / str(step))
            totals["save"] += figures["save"]
        for step, values in enumerate(series):
            with harness.timed(figures, "restore", rounds.raw_bytes(values)):
                restored = jax.block_until_ready(
                    run.restore(step, args=ocp.args.StandardRestore(target))
                )
            totals["restore"] += figures["restore"]
            rounds.check(restored, values)
        return totals | {"size": harness.disk_bytes(path) / rounds.raw_bytes(series)}


def zipnn_size(series):
    if not importlib.util.find_spec("zipnn"):
        return "not installed"
    from zipnn import ZipNN

    arrays = jax.tree.leaves(series)
    codec = ZipNN(input_format="byte", bytearray_dtype=arrays[0].dtype.name)
    return sum(len(codec.compress(a.tobytes())) for a in arrays) / rounds.raw_bytes(series)


def cases():
    for dtype in (ml_dtypes.bfloat16, np.float32):
        steps = map(smollm.weights, smollm.STEPS)
        yield (
            f"{np.dtype(dtype)} weights",
            [{k: v.astype(dtype) for k, v in w.items()} for w in steps],
        )
    yield (
        "unrelated float32 states",
        [{"w": workloads.normal((8192, 8192), seed=i)} for i in range(4)],
    )


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    rows = []
    for name, series in cases():
        results = harness.paired(
            {who: functools.partial(run_round, who, series) for who in REGISTRIES}, 3
        )
        rows.append(
            {"series": name}
            | {f"size, {who}": f"{harness.median(results, who, 'size'):.4f}" for who in REGISTRIES}
            | {"size, ZipNN": zipnn_size(series)}
            | {
                f"{op}, x stock": harness.speedup(results, "stock", "delta", op)
                for op in ("save", "restore")
            }
        )
    harness.report("deltas", rows)


if __name__ == "__main__":
    main()
