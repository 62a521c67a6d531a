"""WeftStorageWriter and WeftStorageReader beside stock DCP: python -m benchmarks.dcp"""

import argparse
import functools
import os
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks import harness, smollm
from weft_orbax.dcp import WeftStager, WeftStorageReader, WeftStorageWriter


def adam():
    return {
        f"{part}.{name}": torch.from_numpy(array)
        for part, arrays in smollm.adam_state().items()
        for name, array in arrays.items()
    }


def bf16():
    weights = smollm.weights(smollm.STEPS[-1])
    return {name: torch.from_numpy(array).bfloat16() for name, array in weights.items()}


def small():
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{i}.weight": torch.randn(64, 64, generator=generator) for i in range(3000)}


STATES = {
    "adam": ("f32 + Adam", adam),
    "bf16": ("bf16 weights", bf16),
    "small": ("3,000 small tensors", small),
}
# Ours, the stock contender, and the speed-up that is aimed for on large and on small tensors.
PAIRS = [
    ("weft", "stock", 1.0, 3.0),
    ("weft, no compression", "stock", 1.5, 3.0),
    ("weft", "stock + zstd", 3.0, 3.0),
]


def settle():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def round_trip(state, target, writer, reader, cold=("cold load",)):
    """A save is timed until its files and their directory are durable."""
    figures, raw = {}, sum(tensor.nbytes for tensor in state.values())
    with harness.scratch() as path:
        settle()
        with harness.timed(figures, "save", raw):
            dcp.save({"state": state}, storage_writer=writer(path))
            harness.make_durable(path)
        for name in ("load", *cold):
            for tensor in target.values():
                tensor.zero_()
            if name in cold:
                harness.drop_cache(path)
            settle()
            with harness.timed(figures, name, raw):
                dcp.load({"state": target}, storage_reader=reader(path))
                settle()
            assert all(
                torch.equal(state[k].view(torch.uint8), target[k].view(torch.uint8)) for k in state
            )
        figures["bytes"] = harness.disk_bytes(path)
    return figures


def throughput(label, state, rounds, many_small):
    run = functools.partial(round_trip, state, {k: torch.empty_like(v) for k, v in state.items()})

    def stock(**options):
        writer = functools.partial(dcp.FileSystemWriter, **options)
        return functools.partial(run, writer, dcp.FileSystemReader)

    def ours(**options):
        writer = functools.partial(WeftStorageWriter, **options)
        return functools.partial(run, writer, WeftStorageReader)

    contenders = {"weft": ours(), "weft, no compression": ours(compression="none")}
    cores = len(os.sched_getaffinity(0))
    counts = sorted({1, min(cores, 8), min(2 * cores, 16)})
    for threads in counts:
        contenders[f"stock ({threads})"] = stock(thread_count=threads)
    for threads in {1, min(cores, 8)}:
        zstd = stock(thread_count=threads, _extensions=[ZStandard()])
        contenders[f"stock + zstd ({threads})"] = zstd
    results = harness.paired(contenders, rounds)

    raw = sum(tensor.nbytes for tensor in state.values())
    for name, family, large_target, small_target in PAIRS:
        for figure in ("save", "load", "cold load"):
            rivals = [each for each in results if each.rpartition(" (")[0] == family]
            best = min(rivals, key=lambda each: harness.median(results, each, figure))
            yield {
                "state": label,
                "operation": figure,
                "ours": name,
                "against (threads)": best,
                "ours, s": harness.median(results, name, figure),
                "stock, s": harness.median(results, best, figure),
                "speed-up": harness.speedup(results, best, name, figure),
                "target": small_target if many_small else large_target,
                "our size": harness.median(results, name, "bytes") / raw,
                "stock size": harness.median(results, best, "bytes") / raw,
            }


def blocked(state, writer, stager):
    """The time until training may change the tensors again."""
    figures = {}
    with harness.scratch() as path:
        settle()
        with harness.timed(figures, "blocks"):
            saving = dcp.async_save(
                {"state": state}, storage_writer=writer(path), async_stager=stager
            )
        saving.result()
    return figures


def staging(label, state, rounds):
    cuda = any(tensor.is_cuda for tensor in state.values())
    reusing = DefaultStager(StagingOptions(cuda, False, False, cuda))
    rivals = {
        "stock's default": None,
        "stock's pinned stager" if cuda else "stock's stager": reusing,
    }
    contenders = {
        name: functools.partial(blocked, state, dcp.FileSystemWriter, stager)
        for name, stager in rivals.items()
    }
    contenders["weft"] = functools.partial(blocked, state, WeftStorageWriter, WeftStager())
    results = harness.paired(contenders, rounds)
    reusing.close()
    for name in rivals:
        yield {
            "state": label,
            "against": name,
            "ours blocks, s": harness.median(results, "weft", "blocks"),
            "stock blocks, s": harness.median(results, name, "blocks"),
            "speed-up": harness.speedup(results, name, "weft", "blocks"),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")

    rows, blocking = [], []
    for key in args.states:
        label, make = STATES[key]
        state = make()
        label += f", {sum(tensor.nbytes for tensor in state.values()) / 1e6:,.0f} MB"
        rows += throughput(label, state, args.rounds, many_small=key == "small")
        blocking += staging(label, state, args.rounds)
    harness.report("dcp", rows)
    harness.report("dcp-staging", blocking)


if __name__ == "__main__":
    main()
