"""A state with every kind of leaf, and a comparison that sees types, shardings and bits."""

import jax
import numpy as np
import orbax.checkpoint as ocp

import weft_orbax as weft
from tests.fixtures.arrays import put, random_bits, sharding

W = random_bits((64, 48), "float32", 1)
B = random_bits((48,), "bfloat16", 2)


def state():
    return {
        "params": {"w": put(W, sharding((2, 4), "a", "b")), "b": put(B, sharding((2, 4)))},
        "host": [np.arange(6).reshape(2, 3), None, 0.5],
        "step": 7,
        "name": "run",
    }


def abstract_of(tree, where=None):
    def leaf(x):
        if isinstance(x, jax.Array):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where or x.sharding)
        return np.zeros_like(x) if isinstance(x, np.ndarray) else type(x)()

    return jax.tree.map(leaf, tree)


def facts(tree):
    """Equal for two trees only if nothing tells them apart."""

    def of(x):
        if isinstance(x, jax.Array):
            data = x if isinstance(x.dtype, np.dtype) else jax.random.key_data(x)
            boxes = {
                s.device.id: (s.index, np.asarray(s.data).tobytes())
                for s in data.addressable_shards
            }
            return "jax", str(x.dtype), x.shape, x.sharding.memory_kind, boxes
        if isinstance(x, np.ndarray | np.generic):
            return type(x), str(x.dtype), x.shape, x.tobytes()
        return type(x), repr(x)

    leaves, structure = jax.tree.flatten_with_path(tree)
    return structure, {jax.tree_util.keystr(keys): of(leaf) for keys, leaf in leaves}


def pytree_restore(target, **fields):
    args = ocp.checkpoint_utils.construct_restore_args(target)
    return ocp.args.PyTreeRestore(target, args, **fields)


def typed(**options):
    """A stock handler over our type handlers, and the WeftTypeHandler."""
    registry = weft.type_handler_registry(**options)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry), registry.handler


def no_space(*_):
    raise OSError(28, "No space left on device")
