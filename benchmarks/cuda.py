"""torch DCP with tensors on a CUDA device, on disk and on tmpfs."""

import argparse
import functools
import warnings

import torch
import torch.distributed.checkpoint as dcp

from benchmarks import harness, workloads
from benchmarks.dcp import round_trip, staging
from weft_orbax.dcp import WeftStorageReader, WeftStorageWriter


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=6.4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    state = {
        name: torch.from_numpy(array).to(args.device)
        for name, array in workloads.layers(args.gigabytes).items()
    }
    label = f"{sum(tensor.nbytes for tensor in state.values()) / 1e9:.2f} GB"
    run = functools.partial(round_trip, state, {k: torch.empty_like(v) for k, v in state.items()})
    ends = {
        "stock": (dcp.FileSystemWriter, dcp.FileSystemReader),
        "8 threads": (
            functools.partial(dcp.FileSystemWriter, thread_count=8),
            dcp.FileSystemReader,
        ),
        "weft": (WeftStorageWriter, WeftStorageReader),
    }
    rows = []
    for medium, cold in harness.accelerator_media():
        contenders = {who: functools.partial(run, *end, cold) for who, end in ends.items()}
        results = harness.paired(contenders, args.rounds)
        rows += [
            harness.announce(
                {"state": label, "medium": medium, "figure": figure}
                | {who: harness.median(results, who, figure) for who in ends}
                | {"x stock": harness.speedup(results, "stock", "weft", figure)}
                | {"x 8 threads": harness.speedup(results, "8 threads", "weft", figure)}
            )
            for figure in ("save", "load", *cold)
        ]
        if medium == "tmpfs":
            harness.report("cuda-staging", list(staging(label, state, args.rounds)))
    harness.report("cuda", rows)


if __name__ == "__main__":
    main()
