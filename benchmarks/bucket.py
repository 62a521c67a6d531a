"""Saves and restores across a slow link to a bucket, beside stock Orbax and stock DCP.

    .ci/servers && python -m benchmarks.bucket

s3:// is MinIO and gs:// is the tests' emulator, each behind a proxy that adds latency and caps
bandwidth. Stock Orbax can't write arrays to s3://, so it is compared on gs:// alone.
"""

import argparse
import contextlib
import functools
import logging
import signal
import sys
import warnings

import numpy as np

from benchmarks import harness, smollm
from tests.fixtures import servers
from tests.fixtures.processes import free_port


def small_leaves():
    """Few, because stock DCP spends several round trips on each."""
    rng = np.random.default_rng(0)
    return {f"leaf{i}": rng.standard_normal((64, 64), np.float32) for i in range(100)}


STATES = {"bf16": smollm.published, "adam": smollm.adam_state, "small": small_leaves}


class Orbax:
    """A CheckpointManager on 8 devices. `weft` holds our options, or is None for stock."""

    def __init__(self, state):
        import jax

        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        self._state = jax.device_put(state, jax.NamedSharding(mesh, jax.P("x")))

    @contextlib.contextmanager
    def run(self, url, weft):
        import jax
        import orbax.checkpoint as ocp

        from weft_orbax import handler_registry

        atomicity = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, self._state)

        def save(step):
            manager.save(step, args=ocp.args.StandardSave(self._state))
            manager.wait_until_finished()

        def restore(step):
            args = ocp.args.StandardRestore(target)
            return jax.block_until_ready(manager.restore(step, args=args))

        with ocp.CheckpointManager(
            url,
            options=ocp.CheckpointManagerOptions(atomicity_options=atomicity),
            handler_registry=None if weft is None else handler_registry(**weft),
        ) as manager:
            yield save, restore

    def bits(self, array):
        return np.asarray(array).tobytes()


class Dcp:
    """One rank. Stock is given as many threads as we use."""

    def __init__(self, state):
        import jax
        import torch

        def tensor(array):
            return torch.tensor(array.view(np.uint8)).view(getattr(torch, array.dtype.name))

        self._state = jax.tree.map(tensor, state)
        self._target = jax.tree.map(torch.zeros_like, self._state)

    @contextlib.contextmanager
    def run(self, url, weft):
        import jax
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

        from weft_orbax.core.options import Options
        from weft_orbax.dcp import WeftStorageReader, WeftStorageWriter

        if weft is None:
            threads = Options().workers(Options().folder(url))
            writer, reader = functools.partial(FsspecWriter, thread_count=threads), FsspecReader
        else:
            writer, reader = functools.partial(WeftStorageWriter, **weft), WeftStorageReader

        def save(step):
            dcp.save(self._state, storage_writer=writer(f"{url}/{step}"))

        def restore(step):
            dcp.load(self._target, storage_reader=reader(f"{url}/{step}"))
            return self._target

        for tensor in jax.tree.leaves(self._target):
            tensor.zero_()
        yield save, restore

    def bits(self, tensor):
        import torch

        return tensor.view(torch.uint8).numpy().tobytes()


def measure(library, state, scheme, port, variant):
    """A save and a restore under a new prefix and, in a store, a second save of the same state."""
    import fsspec
    import jax

    from weft_orbax.core import known

    url, figures = servers.new_prefix(scheme), {}
    options = {"stock": None, "weft": {}, "weft, store_root": {"store_root": url}}[variant]
    known._sightings.clear()  # As in a new process.

    def step(name, action, number):
        servers.requests_through(port)
        with harness.timed(figures, f"{name} s"):
            result = action(number)
        figures[f"{name} requests"] = len(servers.requests_through(port))
        return result

    with library.run(url, options) as (save, restore):
        step("save", save, 1)
        restored = step("restore", restore, 1)
        if options:
            step("unchanged", save, 2)
    for array, back in zip(jax.tree.leaves(state), jax.tree.leaves(restored), strict=True):
        assert library.bits(back) == array.tobytes()
    client, path = fsspec.url_to_fs(url)
    client.invalidate_cache()
    figures["MB"] = client.du(path) / 1e6
    client.rm(path, recursive=True)
    return figures


def compare(library, state, scheme, port, rounds):
    """One row for each variant that runs on the scheme."""
    variants = ["weft", "weft, store_root"]
    if isinstance(library, Dcp) or scheme == "gs":
        variants.insert(0, "stock")
    results = harness.paired(
        {v: functools.partial(measure, library, state, scheme, port, v) for v in variants}, rounds
    )
    for variant in variants:
        row = {"variant": variant, "MB": harness.median(results, variant, "MB")}
        for name in ("save", "restore", "unchanged"):
            for figure, kind in ((f"{name} s", float), (f"{name} requests", round)):
                measured = figure in results[variant][0]
                row[figure] = kind(harness.median(results, variant, figure)) if measured else "-"
        for name in ("save", "restore"):
            row[f"{name} speedup"] = (
                harness.speedup(results, "stock", variant, f"{name} s")
                if "stock" in results
                else "-"
            )
        yield row


def main():
    libraries = {"orbax": Orbax, "dcp": Dcp}
    backends = {"s3": servers.minio, "gs": servers.gcs_emulator}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--states", nargs="+", choices=STATES, default=["bf16", "small"])
    parser.add_argument("--schemes", nargs="+", choices=backends, default=list(backends))
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=list(libraries))
    parser.add_argument("--latency", type=float, default=20, help="ms added to each request")
    parser.add_argument("--bandwidth", type=float, default=125, help="MB/s in each direction")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    ports = {scheme: free_port() for scheme in backends}
    servers.confine_clients(ports["s3"], ports["gs"])
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    logging.getLogger("absl").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "torch.distributed is")

    rows = []
    for scheme in args.schemes:
        port, behind = ports[scheme], free_port()
        link = servers.proxy(port, behind, args.latency / 1e3, args.bandwidth * 1e6)
        with backends[scheme](behind), link:
            for name in args.states:
                state = STATES[name]()
                for library in args.libraries:
                    case = {"scheme": scheme, "state": name, "library": library}
                    print("measuring", *case.values(), file=sys.stderr)
                    found = compare(libraries[library](state), state, scheme, port, args.rounds)
                    rows += [case | row for row in found]
    harness.report("bucket", rows)


if __name__ == "__main__":
    main()
