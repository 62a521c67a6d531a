"""From another format into ours."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, Protocol, runtime_checkable

from weft_orbax.convert import blocks, staging
from weft_orbax.convert.blocks import Block
from weft_orbax.convert.formats import open_any
from weft_orbax.core import dtypes, names, placement
from weft_orbax.core.commit import Destination, commit
from weft_orbax.core.geometry import Box
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import Options
from weft_orbax.core.plan import make_plan
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter, Stats
from weft_orbax.core.write import Shard, Writer
from weft_orbax.errors import ExistsError, MismatchError, UnsupportedError, storage_errors
from weft_orbax.storage import PathLike


@runtime_checkable
class _Chunked(Protocol):
    """A source that can decode only whole chunks of an array."""

    def chunks(self, array: ArrayInfo) -> list[Box]: ...


def import_checkpoint(
    source: PathLike,
    destination: PathLike,
    *,
    allowed_dtypes: Collection[str] | None = None,
    allow_pickle: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Stats:
    """Saves safetensors, or a stock Orbax or DCP checkpoint, in our format. It is atomic."""
    to = Destination(destination, Options.of(options))
    _check_destination(to, overwrite)
    # The fingerprint is one to save with, not one to expect.
    opened = open_any(source, dataclasses.replace(to.options, fingerprint=None), allow_pickle)
    if allowed_dtypes is not None:
        _check_dtypes(opened, allowed_dtypes)
    with staging.pruned_on_failure(to.folder):
        return _save(opened, to)


def _check_destination(to: Destination, overwrite: bool) -> None:
    if not overwrite:
        to.refuse_overwrite("use the overwrite option to replace it")
    with storage_errors(f"saving {to.folder.path}"):
        files, folders = to.folder.list()
    # What a killed import left doesn't count: the commit sweeps it in time.
    if names.ROOT not in files and (folders or not all(map(names.save_of, files))):
        raise ExistsError(f"{to.folder.path}: holds other files; import into a new directory")


def _check_dtypes(source: Source, allowed: Collection[str]) -> None:
    if unknown := sorted(map(str, set(allowed) - dtypes.ITEMSIZE.keys())):
        raise UnsupportedError(
            f"{unknown[0]!r} isn't a dtype; allow a list of names such as bfloat16 and float32"
        )
    refused = [a for a in source.leaves if isinstance(a, ArrayInfo) and a.dtype not in allowed]
    if refused:
        more = f" (and {len(refused) - 1} more arrays)" if len(refused) > 1 else ""
        raise MismatchError(
            f"{source.path}: {refused[0].name}{more}: the dtype {refused[0].dtype} isn't among "
            f"those allowed: {', '.join(sorted(allowed))}"
        )


def _save(source: Source, to: Destination) -> Stats:
    # Batches, not `save_leaves`: a tile at a time would read a row-major file in slivers.
    positions = {a: i for i, a in enumerate(source.leaves) if isinstance(a, ArrayInfo)}
    chunks = {a: source.chunks(a) for a in positions} if isinstance(source, _Chunked) else {}
    # A chunk becomes a shard, so that no tile needs two of them.
    placed: dict[object, placement.Placement] = {
        array: placement.place(array.shape, [(box, 0) for box in boxes], source.path)
        if (boxes := chunks.get(array))
        else placement.on_first(array.shape)
        for array in positions
    }
    leaves = [(leaf, placed.get(leaf)) for leaf in source.leaves]
    plan = make_plan(leaves, 1, to.options, to.final.path, source.metadata)
    most = blocks.budget(to.options)

    def cut() -> Iterator[Block]:
        for array, position in positions.items():
            cell = plan.root.layouts[plan.array(position).layout].cell
            for box in chunks.get(array) or blocks.bands(array.shape, cell, most // array.itemsize):
                yield Block(array, box, array.dtype)

    meter = Meter()
    if progress := to.options.progress:
        total = sum(array.nbytes for array in positions)
        meter = Meter(lambda done, _: progress(done, total))
    with Writer(to, plan, 0, meter) as writer:
        for batch in blocks.read_batches(source, cut(), most, meter):
            writer.write(Shard(positions[block.array], block.box, data) for block, data in batch)
        receipt = writer.finish()
    commit(to, plan, [receipt], meter)
    return meter.stats
