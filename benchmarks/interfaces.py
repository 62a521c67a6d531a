"""Every interface beside its stock counterpart, on states that nothing was tuned for."""

import argparse
import contextlib
import functools
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import psutil
import torch
import torch.distributed.checkpoint as dcp

import weft_orbax as weft
import weft_orbax.v1
from benchmarks import dcp as dcp_benchmark, harness, rounds, workloads
from weft_orbax.dcp import WeftStorageReader, WeftStorageWriter

FIGURES = ("save", "restore", "cold restore")


def plain_round(values, save, load):
    figures = {}
    with harness.scratch() as top:
        with harness.timed(figures, "save", rounds.raw_bytes(values)):
            save(top / "one")
            harness.make_durable(top)
        for name in FIGURES[1:]:
            with harness.timed(figures, name, rounds.raw_bytes(values)):
                restored = jax.block_until_ready(load(top / "one"))
            rounds.check(restored, values)
            del restored
            harness.drop_cache(top)
    return figures


def through_manager(values, names):
    state, target = (workloads.on_devices(values, (8,), abstract) for abstract in (False, True))
    arguments = state, dict.fromkeys(FIGURES[1:], target), values, FIGURES[2:]
    return {who: functools.partial(rounds.manager_round, who, *arguments) for who in names}


def handler(values):
    return through_manager(values, ("stock", "weft"))


def type_handler(values):
    return through_manager(values, ("stock", "weft TypeHandler"))


def v1(values):
    state, target = (workloads.on_devices(values, (8,), abstract) for abstract in (False, True))

    def one_round(context):
        with context():
            return plain_round(
                values,
                lambda path: ocp.v1.save_checkpointables(path, {"state": state}),
                lambda path: ocp.v1.load_checkpointables(path, {"state": target})["state"],
            )

    contexts = {"stock": contextlib.nullcontext, "weft": weft_orbax.v1.context}
    return {who: functools.partial(one_round, context) for who, context in contexts.items()}


def numpy(values):
    stock = ocp.PyTreeCheckpointer()
    ours = lambda path: weft.save(path, values), lambda path: weft.open(path).read()
    return {
        "stock": lambda: plain_round(values, lambda path: stock.save(path, values), stock.restore),
        "weft": lambda: plain_round(values, *ours),
    }


def torch_dcp(values):
    state = {
        name: torch.from_numpy(array.view("u1")).view(getattr(torch, array.dtype.name))
        for name, array in values.items()
    }
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}

    def one_round(writer, reader):
        figures = dcp_benchmark.round_trip(state, target, writer, reader)
        return dict(zip(FIGURES, (figures["save"], figures["load"], figures["cold load"])))

    stock = functools.partial(dcp.FileSystemWriter, thread_count=psutil.cpu_count())
    return {
        "stock": functools.partial(one_round, stock, dcp.FileSystemReader),
        "weft": functools.partial(one_round, WeftStorageWriter, WeftStorageReader),
    }


INTERFACES = {
    "handler": handler,
    "TypeHandler": type_handler,
    "v1": v1,
    "weft.open": numpy,
    "DCP": torch_dcp,
}


def command_line(name, values):
    """Stock has no command, so these are whole-process seconds, beside a restore."""

    def one_round():
        figures = {}
        with harness.scratch() as top:
            weft.save(top / "one", values)
            with harness.timed(figures, "restore, in process"):
                weft.open(top / "one").read()
            with harness.timed(figures, "verify, in process"):
                weft.open(top / "one").verify()
            for words in (
                "show one",
                "verify one",
                "cp one two",
                "export one out",
                "import out in",
            ):
                with harness.timed(figures, words.split()[0]):
                    command = [Path(sys.executable).with_name("weft-orbax"), *words.split()]
                    subprocess.run(command, cwd=top, check=True, capture_output=True)
        return figures

    results = harness.paired({"": one_round}, 3)
    return {"state": name} | {
        figure: harness.median(results, "", figure) for figure in results[""][0]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--states", nargs="+")
    parser.add_argument("--interfaces", nargs="+", default=[*INTERFACES, "CLI"])
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    warnings.filterwarnings("ignore", "torch.distributed is")
    # The values, the state, a restored copy and the page cache must all fit.
    gigabytes = min(16, psutil.virtual_memory().total // (5 << 30))
    states = workloads.UNTUNED | {
        "3,000 small leaves": workloads.MAIN["3,000 small leaves"],
        f"{gigabytes} GiB": lambda: workloads.large(gigabytes),
    }
    rows, commands = [], []
    for name in arguments.states or states:
        values = states[name]()
        count = arguments.rounds if rounds.raw_bytes(values) < 1e9 else 2
        for interface in [each for each in INTERFACES if each in arguments.interfaces]:
            results = harness.paired(INTERFACES[interface](values), count)
            stock, ours = results
            ratios = {f"{f}, x stock": harness.speedup(results, stock, ours, f) for f in FIGURES}
            seconds = {f"{f}, s": harness.median(results, ours, f) for f in FIGURES}
            rows.append(
                harness.announce({"state": name, "interface": interface} | ratios | seconds)
            )
        if "CLI" in arguments.interfaces and rounds.raw_bytes(values) < 1e9:
            commands.append(command_line(name, values))
    for name, table in {"interfaces": rows, "command-line": commands}.items():
        if table:
            harness.report(name, table)


if __name__ == "__main__":
    main()
