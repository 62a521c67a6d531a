"""The TypeHandler: Orbax's PyTreeCheckpointHandler walks the tree, and we store its leaves."""

import collections
import logging
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from weft_orbax.core import matching
from weft_orbax.core.leaves import Leaf
from weft_orbax.core.options import Options
from weft_orbax.core.outline import keys_of
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.errors import UnsupportedError, located
from weft_orbax.orbax import metadata, outline, restoring, saving, stock, trees
from weft_orbax.orbax.group import Group
from weft_orbax.orbax.wishes import Rules
from weft_orbax.sources import open_source

_STOCK_TYPES = {
    "jax.Array": (jax.Array,),
    "np.ndarray": (np.ndarray,),
    "string": (str,),
    "scalar": (int, float, bytes, np.number, np.generic, complex),
}
"""The leaf types that we take over, under the names that stock steps give them."""

_latest = threading.local()


class WeftTypeHandler(ocp.type_handlers.TypeHandler):
    """Stores every leaf that it is given as one checkpoint, so one instance must get them all."""

    _array_metadata_store = None
    """Orbax looks for this, and warns if a handler of jax.Array doesn't say that it has none."""

    def __init__(self, *, multiprocessing_options: Any = None, **options: Any) -> None:
        self.options = Options.of(options)
        self.hosts = multiprocessing_options or ocp.options.MultiprocessingOptions()
        self.stats = Stats()
        """Of the last save or restore. A save's are complete once it has finished."""

    def typestr(self) -> str:
        return outline.TYPESTR

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any] | None = None
    ) -> list[Any]:
        await infos[0].await_path_creation()
        directory = infos[0].parent_dir
        with located(saving.final_path(directory)):
            _refuse_second_writer(infos[0])
            paths = [trees.path_of(info.keypath) for info in infos]
        items = list(zip(paths, values, args or [None] * len(paths)))
        save = saving.Save(directory, items, self.options, self.hosts)
        self.stats = save.stats
        return [save.start()]

    async def deserialize(
        self, infos: Sequence[Any], args: Sequence[Any] | None = None
    ) -> list[Any]:
        directory, args = infos[0].parent_dir, args or [ocp.RestoreArgs()] * len(infos)
        meter = Meter(self.options.progress)
        self.stats = meter.stats
        group = Group("restore", str(directory), self.hosts, self.options.timeout)
        with group.sharing_failure():
            if stock.is_stock(directory, self.options):
                return await self._from_stock(infos, args)
            with meter.phase("plan"):
                source = open_source(directory, self.options)
                items = [(leaf, None, arg) for leaf, arg in zip(_stored(source, infos), args)]
            return restoring.restore_leaves(source, items, Rules(), self.options, meter, group)

    async def _from_stock(self, infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        """Orbax picks a handler by the type asked for, so stock steps come to us as well."""
        batches = collections.defaultdict(list)
        for position, arg in enumerate(args):
            kind = arg.restore_type or np.ndarray
            name = next(name for name, kinds in _STOCK_TYPES.items() if issubclass(kind, kinds))
            batches[name].append(position)
        results: dict[int, Any] = {}
        for name, positions in batches.items():
            batch = [infos[i] for i in positions], [args[i] for i in positions]
            results.update(zip(positions, await _Stock(name, self.options).deserialize(*batch)))
        return [results[position] for position in range(len(infos))]

    async def metadata(self, infos: Sequence[Any]) -> list[Any]:
        directory = infos[0].parent_dir
        source = open_source(directory, self.options)
        # Only dotted names come here. Leaves that share one come in the order of their keys.
        named = collections.defaultdict(list)
        for leaf in sorted(source.leaves, key=keys_of, reverse=True):
            if not matching.is_empty(leaf):
                named[leaf.name].append(leaf)
        missing = [_unsaved(info) for info in infos if info.name not in named]
        matching.refuse(missing, source.path)
        return [metadata.leaf_metadata(named[info.name].pop(), directory) for info in infos]


def _refuse_second_writer(info: Any) -> None:
    """A second root would replace the first. Orbax makes one `ts_context` for each save."""
    context, directory = getattr(_latest, "save", (None, None))
    if context is info.ts_context and directory is info.parent_dir:
        raise UnsupportedError(
            f"{info.name}: this leaf has another WeftTypeHandler than the leaves before it; "
            "register one instance for all types, as weft.type_handler_registry() does"
        )
    _latest.save = info.ts_context, info.parent_dir


def _stored(source: Source, infos: Sequence[Any]) -> list[Leaf]:
    matcher = matching.Matcher(source.leaves, source.path)
    if any(info.keypath is None for info in infos):  # As it is under `transforms`.
        found = [matcher.named(info.name) for info in infos]
    else:
        with located(source.path):
            paths = [trees.path_of(info.keypath) for info in infos]
        found = matcher.match(paths)
    matching.refuse([_unsaved(i) for i, leaf in zip(infos, found) if leaf is None], source.path)
    return [leaf for leaf in found if leaf is not None]


def _unsaved(info: Any) -> str:
    return f"{info.name}: not among the leaves that weft_orbax saved here"


class _Stock(ocp.type_handlers.TypeHandler):
    """Orbax's own handler for one kind of leaf, behind our check of the fingerprint."""

    def __init__(self, name: str, options: Options) -> None:
        # Orbax keeps a handler under its name even when another has taken its types.
        handler = ocp.type_handlers.get_type_handler(name)
        self.handler: Any = handler.handler if isinstance(handler, _Stock) else handler
        self._options = options

    def typestr(self) -> str:
        return self.handler.typestr()

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
        return await self.handler.serialize(values, infos, args)

    async def deserialize(self, infos: Any, args: Any = None) -> Any:
        stock.refuse_fingerprint(infos[0].parent_dir, self._options)
        return await self.handler.deserialize(infos, args)

    async def metadata(self, infos: Any) -> Any:
        return await self.handler.metadata(infos)


def _entries(ours: WeftTypeHandler) -> list[tuple[type, Any]]:
    """In this order, each stock handler keeps its name and loses its types."""
    theirs = [(kinds[0], _Stock(name, ours.options)) for name, kinds in _STOCK_TYPES.items()]
    return [*theirs, *((kind, ours) for kinds in _STOCK_TYPES.values() for kind in kinds)]


def type_handler_registry(**options: Any) -> Any:
    """The registry for `PyTreeCheckpointHandler`. Its `handler` is the WeftTypeHandler."""
    ours, placeholder = WeftTypeHandler(**options), type(ocp.PLACEHOLDER)
    registry = ocp.type_handlers.create_type_handler_registry(
        (placeholder, ocp.type_handlers.get_type_handler(placeholder)), *_entries(ours)
    )
    registry.handler = ours
    return registry


def register_type_handlers(**options: Any) -> WeftTypeHandler:
    """Makes every stock checkpointer in this process write our format. The last call counts."""
    ours = WeftTypeHandler(**options)

    def is_news(record: logging.LogRecord) -> bool:
        return record.module != "type_handler_registry"

    # Orbax would warn of each replacement, and they are what the caller asked for.
    logger = logging.getLogger("absl")
    logger.addFilter(is_news)
    try:
        for kind, handler in _entries(ours):
            ocp.type_handlers.register_type_handler(kind, handler, override=True)
    finally:
        logger.removeFilter(is_news)
    return ours
