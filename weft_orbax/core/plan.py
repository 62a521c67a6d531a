"""The plan of a save: everything in the root that is known before a byte is written."""

from collections.abc import Sequence
from typing import Any

import msgspec
from blake3 import blake3

from weft_orbax.core import dtypes, envelope, geometry, manifest, names, placement, tree, values
from weft_orbax.core.geometry import Box, Layout, Overlap
from weft_orbax.core.leaves import ArrayInfo, Leaf, Sharding
from weft_orbax.core.manifest import ArrayEntry, Root, ValueEntry
from weft_orbax.core.options import Options
from weft_orbax.core.placement import Placement
from weft_orbax.errors import LimitError, MismatchError


class Plan:
    """A root without its parts. The processes of a save all need the same one."""

    def __init__(self, root: Root, ranks: int) -> None:
        self.root = root
        self.ranks = ranks
        self._tiles: dict[tuple[int, Box, int], list[Overlap]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.root, self.ranks)

    def with_id(self, save: str) -> "Plan":
        plan = Plan(msgspec.structs.replace(self.root, save=save), self.ranks)
        plan._tiles = self._tiles
        return plan

    def array(self, leaf: int) -> ArrayEntry:
        entry = self.root.leaves[leaf]
        assert isinstance(entry, ArrayEntry)
        return entry

    def tiles(self, leaf: int, box: Box, rank: int) -> list[Overlap]:
        """The tiles that `rank` writes from its shard `box`: none, if a replica's holder does."""
        key = (self.array(leaf).layout, box, rank)
        if key not in self._tiles:
            overlaps = self.root.layouts[key[0]].overlaps(box)
            self._tiles[key] = [tile for tile in overlaps if tile.owner == rank]
        return self._tiles[key]

    def digest(self) -> str:
        """Equal in processes whose arrays agree in name, dtype and layout."""
        arrays = [
            (position, entry.path, entry.dtype, entry.planes, entry.layout)
            for position, entry in enumerate(self.root.leaves)
            if isinstance(entry, ArrayEntry)
        ]
        return blake3(msgspec.msgpack.encode((arrays, self.root.layouts))).hexdigest()


def make_plan(
    leaves: Sequence[tuple[Leaf, Placement | None]],
    ranks: int,
    options: Options,
    where: str,
    metadata: Any = None,
) -> Plan:
    """Plans a save of `leaves` by `ranks` processes. Each array comes with its placement."""
    if (clash := tree.first_clash(leaf.path for leaf, _ in leaves)) is not None:
        raise MismatchError(f"{where}: {tree.dotted(clash)}: two leaves claim this place")
    arrays = [
        (held, leaf.itemsize) for leaf, held in leaves if held and isinstance(leaf, ArrayInfo)
    ]
    owners = iter(placement.balance(arrays, ranks))
    layouts: dict[Layout, int] = {}
    shardings: dict[Sharding, int] = {}
    # Hashing a layout or a sharding of thousands of devices is too slow to do for each array.
    layout_at: dict[tuple[Placement, int, bytes], int] = {}
    sharding_at: dict[int, int | None] = {id(None): None}
    cells: dict[tuple[Placement, int], geometry.Shape] = {}
    entries: list[ArrayEntry | ValueEntry] = []
    for leaf, held in leaves:
        if len(leaf.path) > tree.MAX_DEPTH:
            raise LimitError(f"{where}: {leaf.name}: nested more than {tree.MAX_DEPTH} deep")
        if not isinstance(leaf, ArrayInfo):
            data = values.encode(leaf.value, f"{where}: {leaf.name}")
            entries.append(ValueEntry(leaf.path, data))
            continue
        assert held is not None
        key = (held, leaf.itemsize, next(owners).astype("<u4").tobytes())
        if key not in layout_at:
            first = key[:2] not in cells
            if first:
                cells[key[:2]] = geometry.choose_cell(held.bounds, leaf.itemsize)
            layout = Layout(held.bounds, cells[key[:2]], key[2])
            if first and (fault := manifest.layout_fault(layout, leaf.itemsize, ranks)):
                raise LimitError(f"{where}: {leaf.name}: {fault}")
            layout_at[key] = layouts.setdefault(layout, len(layouts))
        if leaf.sharding and id(leaf.sharding) not in sharding_at:
            sharding_at[id(leaf.sharding)] = shardings.setdefault(leaf.sharding, len(shardings))
        planes: Any = 1 if options.compression == "none" else dtypes.word_size(leaf.dtype)
        sharding = sharding_at[id(leaf.sharding)]
        entries.append(
            ArrayEntry(
                leaf.path, leaf.dtype, planes, layout_at[key], leaf.origin, sharding, leaf.prng
            )
        )
    root = Root(
        save=names.new_id(),
        leaves=entries,
        layouts=list(layouts),
        shardings=list(shardings),
        parts=[],
        store=None,
        fingerprint=options.fingerprint,
        metadata=values.encode(metadata, f"{where}: custom metadata"),
    )
    envelope.seal(root, where)  # What can't be stored should fail now, not after the write.
    return Plan(root, ranks)
