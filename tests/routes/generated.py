"""Seeded trees, and the restores that a user might ask of them."""

import collections
import dataclasses
import random
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

from tests.fixtures.arrays import put, sharding
from tests.routes.support import abstract_of, pytree_restore

Pair = collections.namedtuple("Pair", ["second", "first"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    z: Any
    a: Any


_DTYPES = ["float32", "float32", "bfloat16", "float16", "int32", "uint8", "bool", "complex64"]


class Generator(random.Random):
    def sharding(self, ndim):
        spec = self.sample([None, None, "a", "b"], ndim)
        return sharding(self.choice([(2, 4), (4, 2), (1, 2)]), *spec)

    def values(self, dtypes):
        shape = [self.choice([4, 8, 12]) for _ in range(self.randrange(4))]
        numbers = np.random.default_rng(self.getrandbits(32)).uniform(0, 100, shape)
        return np.asarray(numbers).astype(self.choice(dtypes))

    def leaf(self):
        match self.choice(["jax", "jax", "jax", "numpy", "numpy", "python", "key", "empty"]):
            case "jax":
                values = self.values(_DTYPES)
                return put(values, self.sharding(values.ndim))
            case "numpy":
                return np.array(self.values([*_DTYPES, "int64", "float64"]).T)
            case "python":
                return self.choice([self.randrange(-9, 1 << 40), self.random(), "résumé"])
            case "key":
                key = jax.random.key(self.randrange(99), impl=self.choice(["threefry2x32", "rbg"]))
                return jax.device_put(key, self.sharding(0))
        return self.choice([None, {}, [], (), optax.EmptyState()])

    def node(self, depth):
        if depth == 0 or self.random() < 0.3:
            return self.leaf()
        x, y = self.node(depth - 1), self.node(depth - 1)
        return self.choice([{"k": x, "j": y}, [x, y], (x, y), Pair(x, y), Node(x, y)])

    def tree(self):
        first = put(np.arange(32, dtype=np.float32).reshape(4, 8), self.sharding(2))
        return {"first": first, **{name: self.node(2) for name in ("p", "q", "r")}}

    def save_args(self, tree):
        def args(x):
            cast = _is_float(x) and self.random() < 0.3
            return ocp.SaveArgs(
                dtype=np.dtype("float16") if cast else None, chunk_byte_size=1 << 20
            )

        return jax.tree.map(args, tree)

    def target(self, tree, dtypes=False, shapes=False):
        def leaf(x):
            if not isinstance(x, jax.Array | np.ndarray):
                return x
            dtype = self.choice(["float32", "bfloat16"]) if dtypes and _is_float(x) else x.dtype
            if isinstance(x, np.ndarray):
                return np.zeros(x.shape, dtype)
            shape = [self.choice([4, 8, 16]) for _ in x.shape] if shapes else x.shape
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(x.ndim))

        return jax.tree.map(leaf, tree)

    def restores(self, tree):
        """Restore args by name. Those that start with "bad" should fail."""
        standard, pytree = ocp.args.StandardRestore, ocp.args.PyTreeRestore
        construct = ocp.checkpoint_utils.construct_restore_args
        moved, resized = self.target(tree), self.target(tree, shapes=True)
        fewer = {name: moved[name] for name in ("first", self.choice("pqr"))}
        extra = {"extra": moved["first"]}
        holes = jax.tree.map(lambda x: ocp.PLACEHOLDER if self.random() < 0.4 else x, moved)

        def each(args):
            return jax.tree.map(lambda x: args(x) if _is_array(x) else ocp.RestoreArgs(), tree)

        def on_mesh(x):
            where = self.sharding(x.ndim)
            return ocp.ArrayRestoreArgs(mesh=where.mesh, mesh_axes=where.spec)

        return {
            "standard, no target": standard(),
            "standard, concrete": standard(tree),
            "standard, abstract": standard(abstract_of(tree)),
            "standard, resharded": standard(moved),
            "standard, cast": standard(self.target(tree, dtypes=True)),
            "standard, resized": standard(resized, strict=False),
            "bad subtree, standard": standard(fewer),
            "no target": pytree(),
            "structure only": pytree(jax.tree.map(lambda _: 0, tree)),
            "concrete, no args": pytree(tree),
            "resharded, no args": pytree(moved),
            "resharded": pytree_restore(moved),
            "cast": pytree_restore(self.target(tree, dtypes=True)),
            "resized": pytree(resized, construct(resized, strict=False)),
            "into NumPy": pytree(tree, each(lambda _: ocp.RestoreArgs(restore_type=np.ndarray))),
            "mesh and axes": pytree(tree, each(on_mesh)),
            "partial": pytree_restore(fewer, partial_restore=True),
            "partial, with more": pytree_restore(fewer | extra, partial_restore=True),
            "no transforms": pytree_restore(fewer | extra, transforms={}),
            "placeholders": pytree_restore(holes),
            "bad subtree": pytree_restore(fewer),
            "bad extra leaf": pytree_restore(moved | extra),
        }


def _is_array(x):
    return isinstance(getattr(x, "dtype", None), np.dtype) and x.dtype.name[-2:] != "64"


def _is_float(x):
    return _is_array(x) and "float" in x.dtype.name
