"""The checkpoint handler, its args, and the registry that routes stock args to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from weft_orbax.core import names
from weft_orbax.core.commit import Destination
from weft_orbax.core.options import Options
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.core.store import collect
from weft_orbax.errors import AbortedError, NotFoundError, UnsupportedError, storage_errors
from weft_orbax.orbax import metadata, outline, private, restoring, saving, stock
from weft_orbax.orbax.group import Group
from weft_orbax.orbax.wishes import Rules
from weft_orbax.sources import open_source


class WeftCheckpointHandler(ocp.AsyncCheckpointHandler):
    """Saves and restores a tree. It takes our args, and stock Standard, PyTree and Array args."""

    def __init__(self, *, multiprocessing_options: Any = None, **options: Any) -> None:
        self.options = Options.of(options)
        self.hosts = multiprocessing_options or ocp.options.MultiprocessingOptions()
        self.stats = Stats()
        """Of the last save or restore. A save's are complete once it has finished."""
        self._last: Destination | None = None

    def begin(self, directory: epath.PathLike, args: Any) -> saving.Save:
        """Takes the snapshot of a save, which the caller then runs."""
        _check_args(args, _SAVE_ARGS, saving.final_path(directory))
        items = saving.tree_items(args.item, args.save_args, directory)
        custom = getattr(args, "custom_metadata", None)
        save = saving.Save(directory, items, self.options, self.hosts, custom)
        self.stats = save.stats
        self._last = save.to
        return save

    async def async_save(self, directory: epath.Path, args: Any) -> list[Any]:
        try:
            save = self.begin(directory, args)
        except Exception:
            saving.wait_for_directory()
            raise
        return [save.start()]

    def save(self, directory: epath.Path, args: Any) -> None:
        self.begin(directory, args).run()

    def finalize(self, directory: epath.Path) -> None:
        """Keeps Orbax from committing a step whose write didn't finish."""
        with storage_errors(f"saving {directory}"):
            if not self.options.folder(directory).stat(names.ROOT):
                raise AbortedError(f"{saving.final_path(directory)}: the save didn't finish")
        outline.write(self.options.folder(directory))

    def restore(self, directory: epath.Path, args: Any = None) -> Any:
        args = WeftRestore() if args is None else args
        _check_args(args, _RESTORE_ARGS, directory)
        meter = Meter(self.options.progress)
        self.stats = meter.stats
        group = Group("restore", str(directory), self.hosts, self.options.timeout)
        with group.sharing_failure():
            with meter.phase("plan"):
                source = self._open(directory)
            if source is None:
                stock.refuse_fingerprint(directory, self.options)
                args = args.for_stock(directory) if isinstance(args, WeftRestore) else args
                return stock.handler_for(args, self.hosts).restore(directory, args=args)
            if getattr(args, "mapping", None) is not None:
                source = args.mapping.apply(source)
            rules = Rules(
                strict=getattr(args, "strict", True),
                layouts=getattr(args, "support_layout", False),
                fallback_sharding=getattr(args, "fallback_sharding", None),
                scalars_are_targets=not isinstance(args, ocp.args.PyTreeRestore),
            )
            restore_args, partial = getattr(args, "restore_args", None), _is_partial(args, source)
            return restoring.restore_tree(
                source, args.item, restore_args, partial, rules, self.options, meter, group
            )

    def metadata(self, directory: epath.Path) -> Any:
        source = self._open(directory)
        if source is None:
            return stock.handler_for(None, self.hosts).metadata(directory)
        return metadata.tree_metadata(source)

    def _open(self, directory: epath.Path) -> Source | None:
        """None for a step that stock Orbax wrote."""
        try:
            return open_source(directory, self.options)
        except NotFoundError:
            if stock.is_stock(directory, self.options):
                return None
            raise

    def close(self) -> None:
        # Orbax deletes old steps after our commit, so the last of them are still in the store.
        last, self._last = self._last, None
        if last and last.store and ocp.utils.is_primary_host(self.hosts.primary_host):
            collect.collect_if_due(last.store)


def _check_args(args: Any, kinds: tuple[type, ...], where: epath.PathLike) -> None:
    if not isinstance(args, kinds):
        choices = ", ".join(kind.__name__ for kind in kinds)
        raise UnsupportedError(f"{where}: the args are {type(args).__name__}, not one of {choices}")


def _is_partial(args: Any, source: Source) -> bool:
    transforms = getattr(args, "transforms", None)
    if getattr(args, "legacy_transform_fn", None) or (
        transforms is not None
        and (jax.tree.leaves(transforms) or not args.transforms_default_to_original)
    ):
        raise UnsupportedError(
            f"{source.path}: this handler takes only transforms={{}}; rename leaves with "
            "WeftRestore(mapping=...), or use weft.type_handler_registry()"
        )
    return transforms is not None or getattr(args, "partial_restore", False)


@ocp.args.register_with_handler(WeftCheckpointHandler, for_save=True)
@dataclasses.dataclass
class WeftSave(ocp.args.CheckpointArgs):
    item: Any
    save_args: Any = None
    custom_metadata: Any = None


@ocp.args.register_with_handler(WeftCheckpointHandler, for_restore=True)
@dataclasses.dataclass
class WeftRestore(ocp.args.CheckpointArgs):
    """The fields of StandardRestore and PyTreeRestore together, and a `weft.Mapping`."""

    item: Any = None
    restore_args: Any = None
    _: dataclasses.KW_ONLY
    strict: bool = True
    partial_restore: bool = False
    support_layout: bool = False
    fallback_sharding: jax.sharding.Sharding | None = None
    mapping: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.item, private.TreeMetadata):
            self.item = self.item.tree
        if isinstance(self.restore_args, private.TreeMetadata):
            self.restore_args = self.restore_args.tree

    def for_stock(self, directory: epath.Path) -> Any:
        """The stock args that mean the same."""
        if self.mapping is not None:
            raise UnsupportedError(f"{directory}: import a stock checkpoint before you map it")
        if self.restore_args is None and not self.partial_restore:
            return ocp.args.StandardRestore(
                self.item, self.strict, self.support_layout, self.fallback_sharding
            )
        if self.fallback_sharding is not None:
            raise UnsupportedError(
                f"{directory}: on a stock step, fallback_sharding can't be combined with "
                "restore_args or partial_restore; give the target's leaves shardings"
            )
        restore_args = self.restore_args or ocp.checkpoint_utils.construct_restore_args(
            self.item, support_layout=self.support_layout, strict=self.strict
        )
        if not self.strict:
            restore_args = jax.tree.map(
                lambda x: dataclasses.replace(x, strict=False) if hasattr(x, "strict") else x,
                restore_args,
            )
        return ocp.args.PyTreeRestore(self.item, restore_args, partial_restore=self.partial_restore)


_TREE_ARGS = (
    WeftSave,
    WeftRestore,
    ocp.args.StandardSave,
    ocp.args.StandardRestore,
    ocp.args.PyTreeSave,
    ocp.args.PyTreeRestore,
)
_ARRAY_ARGS = (ocp.args.ArraySave, ocp.args.ArrayRestore)
_SAVE_ARGS = (WeftSave, ocp.args.StandardSave, ocp.args.PyTreeSave, ocp.args.ArraySave)
_RESTORE_ARGS = tuple(kind for kind in _TREE_ARGS + _ARRAY_ARGS if kind not in _SAVE_ARGS)


class Registry(ocp.handlers.DefaultCheckpointHandlerRegistry):
    handler: WeftCheckpointHandler
    """The one that serves every tree."""

    @property
    def stats(self) -> Stats:
        return self.handler.stats


def handler_registry(items: Mapping[str, Any] | None = None, **options: Any) -> Registry:
    """The registry for `CheckpointManager`, which sends every tree to a WeftCheckpointHandler.

    `items` names handlers for particular items. None stands for ours, which lets a new manager
    read that item's metadata.
    """
    registry = Registry()
    registry.handler = ours = WeftCheckpointHandler(**options)
    for args in _TREE_ARGS:
        registry.add(None, args, ours)
    for name, handler in {"default": None, **(items or {})}.items():
        if handler is None or isinstance(handler, WeftCheckpointHandler):
            for args in _TREE_ARGS + _ARRAY_ARGS:
                registry.add(name, args, handler or ours)
        else:
            theirs = ocp.handlers.create_default_handler_registry(**{name: handler})
            for _, args in theirs.get_all_entries():
                registry.add(name, args, handler)
    return registry
