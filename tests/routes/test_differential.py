"""The same trees and args for stock Orbax and for us. docs/orbax-routes.md lists what differs."""

import enum

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

import weft_orbax as weft
from tests.fixtures.arrays import put, sharding
from tests.routes.generated import Generator
from tests.routes.support import facts, pytree_restore, typed

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

PyTree, Standard = ocp.args.PyTreeRestore, ocp.args.StandardRestore
NO_SAVE, NO_RESTORE = "the save is refused", "the restore is refused"


def handlers():
    stock = ocp.PyTreeCheckpointHandler()
    return {"stock": stock, "handler": weft.WeftCheckpointHandler(), "typed": typed()[0]}


def restored(route, handler, path, args):
    if route == "stock" and isinstance(args, Standard):
        handler = ocp.StandardCheckpointHandler()
    try:
        return handler.restore(epath.Path(path), args=args)
    except ValueError:
        return NO_RESTORE


def described(handler, path):
    def of(leaf):
        where = getattr(leaf, "sharding", None)
        boxes = where and where.to_jax_sharding().devices_indices_map(leaf.shape)
        shape, dtype = getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
        return type(leaf), leaf.name, shape, dtype, boxes

    leaves = jax.tree.leaves_with_path(handler.metadata(epath.Path(path)).tree)
    return {keys: of(leaf) for keys, leaf in leaves}


@pytest.mark.parametrize("seed", range(8))
def test_generated_trees_come_back_as_from_stock(tmp_path, seed):
    generator, routes = Generator(seed), handlers()
    tree = generator.tree()
    casts = generator.save_args(tree) if seed % 2 else None
    for route, handler in routes.items():
        ocp.Checkpointer(handler).save(tmp_path / route, args=ocp.args.PyTreeSave(tree, casts))
    stock = routes.pop("stock")
    for route, handler in routes.items():
        assert described(handler, tmp_path / route) == described(stock, tmp_path / "stock")

    # Where the restore args are silent, our handler follows the target and stock doesn't.
    follows_target = {"resharded, no args"}
    if casts:
        follows_target |= {"concrete, no args", "into NumPy", "mesh and axes"}
    for name, args in generator.restores(tree).items():
        expected = restored("stock", stock, tmp_path / "stock", args)
        assert (expected is NO_RESTORE) == name.startswith("bad"), name
        for route, handler in routes.items():
            if name in follows_target if route == "handler" else isinstance(args, Standard):
                continue
            actual = restored(route, handler, tmp_path / route, args)
            assert facts(actual) == facts(expected), f"{route}: {name}"


def deliberate():
    """(saved leaf, restore args, then what stock, the handler and the TypeHandler give)."""
    everywhere, split = sharding((4,)), sharding((4,), "a")
    values = np.arange(4, dtype=np.float32)
    array, half = put(values, everywhere), put(values.astype(np.float16), split)
    odd, rounded = (put(np.array([16777217], t), everywhere) for t in (np.int32, np.float32))
    key, five = jax.device_put(jax.random.key(1), everywhere), np.zeros(5, np.float32)
    raw_key = put(np.array([0, 1], np.uint32), everywhere)
    to_jax = PyTree(None, {"x": ocp.ArrayRestoreArgs(sharding=everywhere)})
    masked = np.ma.array(values, mask=[0, 1, 0, 0])
    return {
        "NumPy scalar": (np.float32(2), PyTree(), 2.0, np.float32(2), np.float32(2)),
        "bytes": (b"ab", PyTree(), NO_SAVE, b"ab", b"ab"),
        "masked array": (masked, PyTree(), values, NO_SAVE, NO_SAVE),
        "int keys": ({0: 1}, PyTree(), {"0": 1}, {0: 1}, {"0": 1}),
        "bare target": (array, PyTree({"x": half}), array, half, array),
        "lossy target": (odd, Standard({"x": rounded}), rounded, NO_RESTORE, None),
        "lossy args": (odd, pytree_restore({"x": rounded}), rounded, rounded, rounded),
        "float to int": (1.5, pytree_restore({"x": 0}), 1, NO_RESTORE, NO_RESTORE),
        "x64 off": (values.astype(np.float64), to_jax, array, NO_RESTORE, NO_RESTORE),
        "NumPy shape": (values, pytree_restore({"x": five}), values, NO_RESTORE, values),
        "NumPy padding": (
            values, Standard({"x": five}, strict=False), values, np.pad(values, (0, 1)), None
        ),
        "raw key target": (key, Standard({"x": raw_key}), key, raw_key, None),
        "array for None": (None, pytree_restore({"x": array}), None, NO_RESTORE, None),
        "None for array": (array, PyTree({"x": None}), None, NO_RESTORE, None),
        "dict for list": ([1], PyTree({"x": {"0": 0}}), NO_RESTORE, {"0": 1}, NO_RESTORE),
    }  # fmt: skip


@pytest.mark.parametrize("case", deliberate())
def test_deliberate_differences(tmp_path, case):
    leaf, args, *expectations = deliberate()[case]
    for (route, handler), expected in zip(handlers().items(), expectations):
        if route == "typed" and isinstance(args, Standard):
            continue
        try:
            ocp.Checkpointer(handler).save(tmp_path / route, args=ocp.args.PyTreeSave({"x": leaf}))
        except ValueError:
            actual = NO_SAVE
        else:
            actual = restored(route, handler, tmp_path / route, args)
        assert facts(actual["x"] if isinstance(actual, dict) else actual) == facts(expected), route


def test_enum_leaves_are_their_values(tmp_path):
    phase, mode = enum.IntEnum("Phase", "WARM MAIN"), enum.StrEnum("Mode", "FAST")
    for route, handler in handlers().items():
        args = ocp.args.PyTreeSave({"phase": phase.MAIN, "mode": mode.FAST})
        ocp.Checkpointer(handler).save(tmp_path / route, args=args)
        bare = restored(route, handler, tmp_path / route, PyTree())
        assert facts(bare) == facts({"phase": 2, "mode": "fast"})
        args = pytree_restore({"phase": phase.WARM, "mode": ""})
        assert restored(route, handler, tmp_path / route, args)["phase"] is phase.MAIN
