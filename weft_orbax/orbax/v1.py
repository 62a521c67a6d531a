"""Orbax's v1 API: a CheckpointableHandler around our handler, and the context that selects it."""

import asyncio
from collections.abc import Awaitable, Generator
from typing import Any, ClassVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.experimental import v1

from weft_orbax.core import dtypes, matching, tree
from weft_orbax.core.leaves import ArrayInfo, Leaf
from weft_orbax.core.options import WORKER_BYTES, Options
from weft_orbax.core.stats import Stats
from weft_orbax.errors import AbortedError, UnsupportedError
from weft_orbax.orbax import metadata, outline, private, saving, stock
from weft_orbax.orbax.checkpointer import in_background
from weft_orbax.orbax.handler import WeftCheckpointHandler, WeftRestore, WeftSave
from weft_orbax.sources import open_source

_STATE = "state"
"""The name that `save` and `load` give a tree. Orbax binds it to its own handler."""
_SCALARS = (int, float, complex, str, bytes, np.generic)


class WeftCheckpointableHandler:
    """Saves and loads a tree. Orbax makes its own instances, so options belong to a subclass."""

    options: ClassVar[dict[str, Any]] = {}
    stats: ClassVar[Stats] = Stats()
    """Of the last save or load through this class."""

    def __init__(self) -> None:
        self._context = private.get_context()

    def _handler(self, where: Any, memory: int | None = None) -> WeftCheckpointHandler:
        """Our handler, with the context's settings where our own options say nothing."""
        context = self._context
        if context.pathways.checkpointing_impl is not None:
            raise UnsupportedError(f"{where}: weft_orbax doesn't run on Pathways; use stock Orbax")
        implied = {
            "compression": "zstd" if context.array.saving.use_compression else "none",
            "snapshot_limit": context.memory.transfer_concurrent_bytes,
            "memory_limit": memory and max(memory, WORKER_BYTES),
        }
        return WeftCheckpointHandler(
            multiprocessing_options=context.multiprocessing.v0(), **implied | self.options
        )

    async def save(self, directory: Any, checkpointable: Any) -> Awaitable[None]:
        context, where = self._context, saving.final_path(directory.path)
        if context.pytree.saving.pytree_metadata_options.support_rich_types:
            raise UnsupportedError(f"{where}: support_rich_types isn't supported; load a target")
        if context.memory.serialization_status_callback is not None:
            raise UnsupportedError(
                f"{where}: serialization_status_callback isn't supported; use the progress option"
            )
        handler = self._handler(where, context.memory.write_concurrent_bytes)
        casts = _save_args(checkpointable, context.array.saving)
        save = handler.begin(directory.path, WeftSave(checkpointable, casts))
        type(self).stats = save.stats
        primary = ocp.utils.is_primary_host(handler.hosts.primary_host)
        rest = _Saving(save, directory, primary, context.asynchronous.timeout_secs)
        # What didn't fit in the snapshot has to be written before the user has the state back.
        if not save.released:
            save.wait_for_release(await rest.start())
        return rest

    async def load(self, directory: Any, abstract_checkpointable: Any = None) -> Awaitable[Any]:
        context = self._context
        handler = self._handler(directory, context.memory.read_concurrent_bytes)
        if stock.is_stock(directory, handler.options):
            stock.refuse_fingerprint(directory, handler.options)
            type(self).stats = Stats()
            theirs = v1.handlers.PyTreeHandler(context=context)
            return await theirs.load(directory, abstract_checkpointable)
        args = WeftRestore(
            # A class in a leaf's place says all that it has to say through its restore args.
            jax.tree.map(lambda x: object() if isinstance(x, type) else x, abstract_checkpointable),
            jax.tree.map(_restore_args, abstract_checkpointable),
            strict=not context.array.loading.enable_padding_and_truncation,
            partial_restore=context.pytree.loading.partial_load,
            support_layout=True,
        )
        # Not left for the awaitable, whose errors Orbax reports as a missing handler.
        loaded = asyncio.get_running_loop().create_future()
        try:
            loaded.set_result(handler.restore(directory, args))
        finally:
            type(self).stats = handler.stats
        return loaded

    async def metadata(self, directory: Any) -> Any:
        options = self._handler(directory).options
        if stock.is_stock(directory, options):
            return await v1.handlers.PyTreeHandler(context=self._context).metadata(directory)
        leaves = open_source(directory, options).leaves
        return tree.unflatten((leaf.path, _abstract(leaf, directory)) for leaf in leaves)

    def is_handleable(self, checkpointable: Any) -> bool:
        # Orbax asks only the handlers that were registered without a name.
        registry = self._context.checkpointables.registry
        if registry.has(_STATE) and registry.get(_STATE) is v1.handlers.PyTreeHandler:
            raise UnsupportedError(
                f"Orbax's own handler is still bound to {_STATE!r}, and would save it in place of "
                "WeftCheckpointableHandler; use weft_orbax.v1.context()"
            )
        kinds = (jax.Array, np.ndarray, *_SCALARS)
        return all(isinstance(leaf, kinds) for leaf in jax.tree.leaves(checkpointable))

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool:
        return all(
            leaf is ocp.PLACEHOLDER
            or issubclass(leaf if isinstance(leaf, type) else type(leaf), _SCALARS)
            or _has(leaf, "shape")
            for leaf in jax.tree.leaves(abstract_checkpointable)
        )


class _Saving:
    """The rest of a save. `training.Checkpointer` cancels it through `commit_futures`.

    It starts when awaited: if another checkpointable is refused, no directory will ever come.
    """

    def __init__(self, save: saving.Save, directory: Any, primary: bool, timeout: float) -> None:
        self.commit_futures = [save]
        self._save = save
        self._directory = directory
        self._primary = primary
        self._timeout = timeout
        self._future: Any = None

    async def start(self) -> Any:
        if self._future is None:
            await self._directory.await_creation()
            self._future = in_background(self._write)
        return self._future

    def _write(self) -> None:
        self._save.run()
        if self._primary:
            outline.write(self._save.to.folder)

    async def _finish(self) -> None:
        try:
            await asyncio.to_thread((await self.start()).result, self._timeout)
        except BaseException as failure:
            self._save.cancel()
            if isinstance(failure, TimeoutError):
                where = self._save.to.final.path
                raise AbortedError(f"{where}: the save timed out: {failure}") from failure
            raise

    def __await__(self) -> Generator[Any, None, None]:
        return self._finish().__await__()


def _save_args(state: Any, settings: Any) -> Any:
    """The casts that the context's storage options ask for."""
    overall = settings.storage_options and settings.storage_options.dtype
    choose = settings.scoped_storage_options_creator
    if overall is None and choose is None:
        return None

    def args(keys: Any, leaf: Any) -> Any:
        own = choose and choose(keys, leaf)
        if own and own.dtype is not None:
            return ocp.SaveArgs(dtype=own.dtype)
        is_keys = isinstance(leaf, jax.Array) and not isinstance(leaf.dtype, np.dtype)
        return ocp.SaveArgs(dtype=None if is_keys or isinstance(leaf, str | bytes) else overall)

    return jax.tree.map_with_path(args, state)


def _has(leaf: Any, field: str) -> bool:
    """Whether an abstract leaf, or the class that stands for one, has the field."""
    kind = leaf if isinstance(leaf, type) else type(leaf)
    fields = getattr(kind, "__annotations__", ()), getattr(leaf, "__dict__", ())
    return hasattr(kind, field) or any(field in names for names in fields)


def _restore_args(leaf: Any) -> Any:
    """None for the targets that our handler knows. v1 also takes classes and look-alikes."""
    known = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, *_SCALARS)
    if leaf is ocp.PLACEHOLDER or isinstance(leaf, known):
        return None
    if isinstance(leaf, type) and issubclass(leaf, _SCALARS):
        return ocp.RestoreArgs(restore_type=leaf)
    if _has(leaf, "sharding"):
        return ocp.ArrayRestoreArgs(sharding=None if isinstance(leaf, type) else leaf.sharding)
    return ocp.RestoreArgs(restore_type=np.ndarray) if _has(leaf, "shape") else None


def _abstract(leaf: Leaf, directory: Any) -> Any:
    """A stored leaf as v1 describes one, which also serves as a target."""
    if isinstance(leaf, ArrayInfo):
        dtype = dtypes.numpy_dtype(leaf.dtype, f"{directory}: {leaf.name}")
        if leaf.origin == "scalar" and issubclass(dtype.type, np.number):
            return dtype.type(0)
        if leaf.origin != "jax":
            return private.NumpyMetadata(leaf.shape, dtype, None)
        sharding = metadata.leaf_metadata(leaf, directory).sharding
        return private.ArrayMetadata(leaf.shape, dtype, sharding, None)
    if matching.is_empty(leaf):
        return leaf.value
    blanks = {str: "string", bytes: b"", bool: False, int: 0, float: 0.0, complex: np.complex128()}
    return blanks.get(type(leaf.value), ocp.PLACEHOLDER)


def _typestr(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def context(base: Any = None, **options: Any) -> Any:
    """A copy of the context `base`, or of the active one, that gives us what stock trees would get.

    Handlers of other kinds keep their names and their precedence.
    """
    Options.of(options)
    # Steps record the class's name, which must not depend on the options.
    ours = type(
        WeftCheckpointableHandler.__name__,
        (WeftCheckpointableHandler,),
        {"options": options, "stats": Stats(), "__module__": __name__},
    )
    made = v1.Context(base or private.get_context())
    old, new = (
        made.checkpointables.registry,
        v1.handlers.local_registry(include_global_registry=False),
    )
    theirs = v1.handlers.PyTreeHandler
    readable = [
        WeftCheckpointHandler.typestr(),
        _typestr(theirs),
        *v1.handlers.global_registry().get_secondary_typestrs(theirs),
    ]
    entries = [
        (ours if issubclass(kind, theirs | WeftCheckpointableHandler) else kind, name)
        for kind, name in old.get_all_entries()
    ]
    if (ours, None) not in entries:
        entries.insert(0, (ours, None))
    if not old.has(_STATE):
        entries.append((ours, _STATE))
    for kind, name in sorted(dict.fromkeys(entries), key=lambda entry: entry[1] is not None):
        aliases = readable if kind is ours else old.get_secondary_typestrs(kind)
        new.add(kind, checkpointable_name=name, secondary_typestrs=aliases)
    made.checkpointables.registry = new
    return made


def stats(context: Any) -> Stats:
    """Of the last tree saved or loaded under a context that `context()` made."""
    for kind, _ in context.checkpointables.registry.get_all_entries():
        if issubclass(kind, WeftCheckpointableHandler):
            return kind.stats
    raise UnsupportedError("this context wasn't made by weft_orbax.v1.context()")
