"""One timed round through CheckpointManager: a save, a restore, and a resharded restore."""

import time

import jax
import numpy as np
import orbax.checkpoint as ocp

import weft_orbax as weft
from benchmarks import harness


def _pytree(**keywords):
    handler = ocp.PyTreeCheckpointHandler(**keywords)
    return ocp.handlers.create_default_handler_registry(default=handler)


REGISTRIES = {
    "stock": lambda: None,
    "stock, uncompressed": lambda: _pytree(use_compression=False),
    "weft": lambda: weft.handler_registry(),
    "weft TypeHandler": lambda: _pytree(type_handler_registry=weft.type_handler_registry()),
}
_STANDARD = ("stock", "weft")


def raw_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _same_bits(actual, expected):
    kind = f"u{expected.itemsize}"
    if isinstance(expected, jax.Array):  # On the device, which spares an accelerator the transfer.
        return jax.numpy.array_equal(actual.view(kind), expected.view(kind))
    shards = getattr(actual, "addressable_shards", None)
    parts = [(s.data, expected[s.index]) for s in shards] if shards else [(actual, expected)]
    return all(np.array_equal(np.asarray(a).view(kind), b.view(kind)) for a, b in parts)


def check(restored, values):
    """Every bit is compared, outside the timing."""
    pairs = zip(jax.tree.leaves(restored), jax.tree.leaves(values), strict=True)
    if not all(_same_bits(*pair) for pair in pairs):
        raise AssertionError("a restored array differs from the saved one")


def _restore_args(contender, target):
    if contender in _STANDARD:
        return ocp.args.StandardRestore(target)
    return ocp.args.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))


def manager_round(contender, state, targets, values, cold=(), meanwhile=None):
    """`targets` is {figure: abstract state}; those named in `cold` start with an empty cache.

    `meanwhile(manager)` runs on the main thread while the save is in the background.
    """
    figures, registry = {}, REGISTRIES[contender]()
    save = ocp.args.StandardSave if contender in _STANDARD else ocp.args.PyTreeSave
    with harness.scratch() as path, ocp.CheckpointManager(path, handler_registry=registry) as run:
        with harness.timed(figures, "save", raw_bytes(values)):
            start = time.perf_counter()
            run.save(1, args=save(state))
            figures["blocked"] = time.perf_counter() - start
            if meanwhile:
                meanwhile(run)
            run.wait_until_finished()
            harness.make_durable(path)
        if contender == "weft" and registry.stats.shared_bytes:
            raise AssertionError("the save shared tiles with an earlier round")
        figures["size"] = harness.disk_bytes(path) / raw_bytes(values)
        for name, target in targets.items():
            args = _restore_args(contender, target)
            if name in cold:
                harness.drop_cache(path)
            with harness.timed(figures, name, raw_bytes(values)):
                restored = jax.block_until_ready(run.restore(1, args=args))
            check(restored, values)
            del restored
    return figures
