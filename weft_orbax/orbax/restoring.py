"""Restoring a tree: pairing a target's leaves with stored ones, and reporting what differs."""

from collections.abc import Sequence
from typing import Any

import orbax.checkpoint as ocp

from weft_orbax.core import matching, tree
from weft_orbax.core.leaves import Leaf, Value
from weft_orbax.core.options import Options
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter
from weft_orbax.core.values import Pickled
from weft_orbax.errors import located
from weft_orbax.orbax import loading, trees
from weft_orbax.orbax.group import Group
from weft_orbax.orbax.wishes import Misfit, Rules, Wish, wish_for

_ADVICE = "To restore only the leaves that both have, pass partial_restore=True."


def restore_leaves(
    source: Source,
    items: Sequence[tuple[Leaf, Any, Any]],
    rules: Rules,
    options: Options,
    meter: Meter,
    group: Group,
    differences: Sequence[str] = (),
) -> list[Any]:
    """Restores (stored leaf, target, restore args) triples, unless they or `differences` object."""
    planned: list[Wish | Value] = []
    misfits = []
    with meter.phase("plan"), located(source.path):
        for leaf, target, args in items:
            try:
                if isinstance(leaf, Value) and isinstance(leaf.value, Pickled):
                    raise Misfit("a pickled object, which only weft_orbax.dcp loads; leave it out")
                planned.append(wish_for(leaf, target, args, rules))
            except Misfit as misfit:
                misfits.append(f"{leaf.name}: {misfit}")
    matching.refuse([*misfits, *differences], source.path, _ADVICE if differences else "")
    wishes = [wish for wish in planned if isinstance(wish, Wish)]
    loaded = iter(loading.load(source, wishes, options, meter, group))
    return [next(loaded) if isinstance(wish, Wish) else wish.value for wish in planned]


def _opened(leaves: Sequence[Leaf], paths: Sequence[tree.Path]) -> list[Leaf]:
    """DCP stores a tuple or list as one value. It is opened where the target goes inside it."""
    whole = {
        leaf.name for leaf in leaves if isinstance(leaf, Value) and not matching.is_empty(leaf)
    }
    inside = whole & {tree.dotted(p[:n]) for p in paths for n in range(1, len(p))} if whole else ()
    opened: list[Leaf] = []
    for leaf in leaves:
        if isinstance(leaf, Value) and leaf.name in inside:
            opened += [Value(*pair) for pair in tree.flatten(leaf.value, leaf.path)]
        else:
            opened.append(leaf)
    return opened


def _asks_nothing(target: Any) -> bool:
    return target is ocp.PLACEHOLDER or trees.is_empty(target)


def restore_tree(
    source: Source,
    target: Any,
    restore_args: Any,
    partial: bool,
    rules: Rules,
    options: Options,
    meter: Meter,
    group: Group,
) -> Any:
    """The tree in `target`'s structure or, with no target, as dicts and lists."""
    stored: Sequence[Leaf | None]
    with located(source.path):
        if target is None:
            stored, paths = source.leaves, [leaf.path for leaf in source.leaves]
            results: list[Any] = [None] * len(paths)
        else:
            paths, results, structure = trees.flatten(target)
        args = trees.args_for(paths, restore_args, "restore_args", spare=partial)
    leaves = source.leaves if target is None else _opened(source.leaves, paths)
    if target is not None:
        stored = matching.Matcher(leaves, source.path).match(paths)

    items, positions, differences, used = [], [], [], set()
    for position, (leaf, wanted, arg) in enumerate(zip(stored, results, args)):
        if wanted is ocp.PLACEHOLDER or (arg and arg.restore_type is type(ocp.PLACEHOLDER)):
            results[position] = ocp.PLACEHOLDER
        elif target is not None and trees.is_empty(wanted):
            continue
        elif leaf is not None and not (partial and target is not None and matching.is_empty(leaf)):
            items.append((leaf, wanted, None if matching.is_empty(leaf) else arg))
            positions.append(position)
        elif not partial:
            differences.append(f"{tree.dotted(paths[position])}: in the target, but not saved")
        used.add(leaf)
    if not partial:
        differences += [
            f"{leaf.name}: saved as {leaf}, but not in the target"
            for leaf in leaves
            if leaf not in used and not matching.is_empty(leaf)
        ]
    elif not any(stored) and not all(map(_asks_nothing, results)):
        # Most likely a wrong prefix, and the user would go on with the initial weights.
        example = f", such as {leaves[0].name}" if leaves else ""
        matching.refuse([f"the target has none of the saved leaves{example}"], source.path)
    restored = restore_leaves(source, items, rules, options, meter, group, differences)
    for position, value in zip(positions, restored):
        results[position] = value
    return tree.unflatten(zip(paths, results)) if target is None else structure.unflatten(results)
