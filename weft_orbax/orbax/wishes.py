"""What a target leaf and its restore args ask for. This is the one leaf conversion on restore."""

import contextlib
import dataclasses
import enum
import functools
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental.layout import Format
from jax.sharding import AbstractMesh, NamedSharding

from weft_orbax.core import dtypes
from weft_orbax.core.geometry import Shape
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value, describe
from weft_orbax.orbax import metadata, shardings

_SCALARS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Misfit(Exception):
    """A leaf can't be restored as asked. The caller lists them all in one error."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """The settings of a restore that apply to every leaf."""

    strict: bool = True
    layouts: bool = True
    """Whether a target's device layout counts, as well as its sharding."""
    fallback_sharding: jax.sharding.Sharding | None = None
    scalars_are_targets: bool = True
    """False where, as in PyTreeRestore, a Python value only marks a leaf's place."""


@dataclasses.dataclass(slots=True)
class Wish:
    array: ArrayInfo
    kind: type
    """jax.Array, np.ndarray, np.generic or a Python scalar type."""
    dtype: str
    shape: Shape
    explicit: bool = False
    """Whether the restore args named the dtype."""
    sharding: Any = None
    layout: Any = None
    prng: str | None = None
    spread: bool = False
    inline: np.ndarray | None = None
    """The data, if it was stored as a value."""

    @property
    def format(self) -> Any:
        return self.sharding if self.layout is None else Format(self.layout, self.sharding)


def wish_for(leaf: Leaf, target: Any, args: Any, rules: Rules) -> Wish | Value:
    """How to restore `leaf`; a Value is returned as it is. `target` and `args` may be None."""
    if args is not None and not isinstance(args, ocp.RestoreArgs):
        raise Misfit(f"its restore args are of type {type(args).__name__}, not RestoreArgs")
    if isinstance(target, ocp.metadata.ScalarMetadata | ocp.metadata.StringMetadata):
        target = None
    if not rules.scalars_are_targets and not hasattr(target, "shape"):
        target = None
    kind = (args and args.restore_type) or _kind_of(target, leaf)
    kind = jax.Array if isinstance(kind, type) and issubclass(kind, jax.Array) else kind
    asked = args and args.dtype
    array, inline = leaf, None
    if isinstance(array, Value):
        if kind in (None, type(array.value)) and asked is None and not hasattr(target, "shape"):
            return array
        if isinstance(kind, enum.EnumType) and issubclass(kind, type(array.value)):
            try:
                return Value(array.path, kind(array.value))
            except ValueError:
                raise Misfit(f"saved as {array.value!r}, which is no {kind.__name__}") from None
        if kind in (np.str_, np.bytes_) and issubclass(kind, type(array.value)):
            return Value(array.path, kind(array.value))
        array, inline = _as_array(array, kind)
        kind = kind or type(leaf.value)  # type: ignore[union-attr]
    if kind is None:
        kind = {"jax": jax.Array, "scalar": np.generic}.get(array.origin, np.ndarray)
        if kind is jax.Array and target is None and asked is None and not _jax_holds(array.dtype):
            kind = np.ndarray
    if isinstance(kind, type) and issubclass(kind, np.generic) and kind is not np.generic:
        kind, asked = np.generic, asked or (args and args.restore_type and np.dtype(kind))
    if kind not in (jax.Array, np.ndarray, np.generic, *_SCALARS):
        raise Misfit(f"saved as {leaf}, target is {getattr(kind, '__name__', kind)}")

    wish = Wish(array, kind, array.dtype, array.shape, inline=inline)
    dtype = getattr(target, "dtype", None) if asked is None else asked
    shape = getattr(args, "global_shape", None)
    shape = getattr(target, "shape", None) if shape is None else shape
    if _is_key(dtype) or _is_key(getattr(target, "dtype", None)):
        shape = _fit_keys(wish, target if hasattr(target, "dtype") else args)
    else:
        raw_target = isinstance(target, jax.Array | jax.ShapeDtypeStruct)
        wish.prng = array.prng if kind is jax.Array and not raw_target else None
        if wish.prng:
            _key_dtype(wish.prng)
        if dtype is not None:
            wish.dtype, wish.explicit = dtypes.name_of_asked(dtype, leaf.name), asked is not None
        elif kind in _SCALARS:
            wish.dtype = _SCALARS[kind]
    wish.shape = (
        () if kind in (np.generic, *_SCALARS) else wish.shape if shape is None else tuple(shape)
    )
    if wish.shape != array.shape:
        strict = rules.strict and getattr(args, "strict", True)
        if strict or len(wish.shape) != len(array.shape):
            raise Misfit(f"saved as {leaf}, target is {describe(wish.dtype, wish.shape)}")
    dtypes.numpy_dtype(wish.dtype, leaf.name)
    if kind is jax.Array:
        _fit_devices(wish, target, args, rules)
    return wish


def _kind_of(target: Any, leaf: Leaf) -> type | None:
    """None leaves the choice to how the leaf was saved."""
    if target is None:
        return None
    if isinstance(target, jax.ShapeDtypeStruct | ocp.metadata.ArrayMetadata):
        from_host = not isinstance(leaf, ArrayInfo) or leaf.origin in ("numpy", "scalar")
        return np.ndarray if target.sharding is None and from_host else jax.Array
    if isinstance(target, np.ndarray):
        return np.ndarray
    return jax.Array if isinstance(target, jax.Array) else type(target)


def _as_array(leaf: Value, kind: Any) -> tuple[ArrayInfo, np.ndarray]:
    if isinstance(leaf.value, int | float | complex | np.generic | np.ndarray):
        data = np.asarray(leaf.value)
        if data.dtype != object:
            return ArrayInfo(leaf.path, dtypes.name_of(data.dtype, leaf.name), data.shape), data
    raise Misfit(f"saved as {leaf}, target is {getattr(kind, '__name__', 'an array')}")


def _is_key(dtype: Any) -> bool:
    plain = isinstance(dtype, np.dtype | str | None)
    return not plain and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


@functools.cache
def _key_dtype(impl: str) -> Any:
    try:
        return jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype
    except ValueError as cause:
        raise Misfit(f"its keys are of {impl!r}, unknown here; restore it to NumPy") from cause


def _fit_keys(wish: Wish, keys: Any) -> Shape | None:
    """Checks a target of typed keys, and gives the shape of its data."""
    array, dtype, shape = wish.array, keys.dtype, getattr(keys, "shape", None)
    saved = array.prng and _key_dtype(array.prng)
    if saved != dtype:
        raise Misfit(f"saved as {saved or array}, target is {dtype}")
    wish.prng = array.prng
    return None if shape is None else (*shape, array.shape[-1])


def _jax_holds(dtype: str) -> bool:
    wide = dtype in ("int64", "uint64", "float64", "complex128")
    return not wide or jax.dtypes.canonicalize_dtype(dtype) == np.dtype(dtype)


def _fit_devices(wish: Wish, target: Any, args: Any, rules: Rules) -> None:
    if not _jax_holds(wish.dtype):
        raise Misfit(
            f"JAX would narrow {wish.dtype} while jax_enable_x64 is off; turn that on, restore "
            "into NumPy, or ask for a narrower dtype"
        )
    sharding = getattr(args, "sharding", None)
    if sharding is None and getattr(args, "mesh", None) is not None:
        if args.mesh_axes is None:
            raise Misfit("its restore args have a mesh and no mesh_axes")
        sharding = NamedSharding(args.mesh, args.mesh_axes)
    if isinstance(sharding, ocp.metadata.ShardingMetadata):
        sharding = sharding.to_jax_sharding()
    elif isinstance(sharding, Format):
        sharding, wish.layout = sharding.sharding, sharding.layout
    elif sharding is None and isinstance(getattr(target, "sharding", None), jax.sharding.Sharding):
        sharding = target.sharding
        if rules.layouts and not wish.prng:
            wish.layout = target.format.layout
    elif sharding is None and isinstance(target, ocp.metadata.ArrayMetadata):
        # The checkpoint's own is left to `rebuild`, which knows its memory kind too.
        saved = wish.array.sharding and metadata.sharding_of(wish.array.sharding)
        if target.sharding is not None and target.sharding is not saved:
            with contextlib.suppress(ValueError):  # Its devices aren't here.
                sharding = target.sharding.to_jax_sharding()
    if sharding is not None and not isinstance(sharding, jax.sharding.Sharding):
        raise Misfit(f"its sharding is {sharding!r}, not a jax.sharding.Sharding")
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        if mesh.abstract_mesh.shape_tuple != sharding.mesh.shape_tuple:
            raise Misfit("its target's mesh has no devices; restore under jax.set_mesh")
        sharding = NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    if sharding is None and wish.array.sharding:
        sharding = shardings.rebuild(wish.array.sharding, wish.shape)
    wish.sharding = (
        sharding or rules.fallback_sharding or shardings.single_device(jax.local_devices()[0])
    )
    wish.spread = isinstance(args, ocp.type_handlers.SingleReplicaArrayRestoreArgs)
    try:
        shardings.local_boxes(wish.sharding, wish.shape)
    except (ValueError, IndexError, AssertionError) as cause:
        raise Misfit(f"its sharding doesn't fit the shape {list(wish.shape)}: {cause}") from cause
