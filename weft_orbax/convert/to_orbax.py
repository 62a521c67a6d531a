"""Writing a source as a checkpoint that stock Orbax restores."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import tensorstore

from weft_orbax.convert import blocks, orbax_layout as layout, staging
from weft_orbax.convert.blocks import Block
from weft_orbax.core import dtypes, geometry, outline, steps, tree
from weft_orbax.core.leaves import ArrayInfo, Leaf, Value
from weft_orbax.core.options import Options
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter
from weft_orbax.errors import ExistsError, StorageError, UnsupportedError
from weft_orbax.storage import Folder

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_DATABASE = ["d", "manifest.ocdbt"]


def write_orbax(
    source: Source, targets: dict[ArrayInfo, str], folder: Folder, options: Options, meter: Meter
) -> None:
    if any(folder.list()):
        raise ExistsError(f"{folder.path}: isn't empty; export into a new directory")
    leaves = list(_expanded(source))
    kinds = {leaf: _kind(leaf, f"{source.path}: {leaf.name}") for leaf in leaves}
    for array, dtype in targets.items():
        if not hasattr(tensorstore, dtype):
            raise UnsupportedError(f"{source.path}: {array.name}: Orbax has no dtype {dtype}")
    documents = _documents(kinds, source)
    names = [*_DATABASE, layout.ARRAYS_FOLDER, *documents]
    with staging.staged(folder, names) as to, layout.failing_as(StorageError, folder.path):
        kvstore = layout.kvstore(to, ocdbt=True)
        _write_arrays(source, targets, kvstore, options, meter)
        numbers = [v for v in leaves if isinstance(v, Value) and kinds[v] == "scalar"]
        stores = _create(kvstore, {v: np.asarray(v.value).dtype for v in numbers})
        _wait([stores[v].write(v.value) for v in numbers])
        if keys := [array for array in targets if array.prng]:
            to.child(layout.ARRAYS_FOLDER).make()
            to.child(layout.ARRAYS_FOLDER).replace(layout.ARRAYS, _notes(keys))
        for name, content in documents.items():
            to.replace(name, content)


def _expanded(source: Source) -> Iterator[Leaf]:
    """Orbax has no leaf for a container of values, such as an optimizer's `betas`."""
    for leaf in source.leaves:
        if isinstance(leaf, Value):
            yield from (Value(*pair) for pair in tree.flatten(leaf.value, leaf.path))
        else:
            yield leaf


def _kind(leaf: Leaf, where: str) -> str:
    if not leaf.name:
        raise UnsupportedError(f"{where}Orbax needs a tree, and this is one leaf with no name")
    if isinstance(leaf, ArrayInfo):
        # Not as jax.Array, which Orbax can't restore without a target or the saving devices.
        return "scalar" if leaf.origin == "scalar" else "np.ndarray"
    if empty := outline.empty_kind(leaf):
        return empty
    if isinstance(leaf.value, str):
        return "string"
    if np.isscalar(leaf.value) and np.asarray(leaf.value).dtype.kind in "biufc":
        return "scalar"
    raise UnsupportedError(
        f"{where}: Orbax can't store this {type(leaf.value).__name__}; select a subtree without it"
    )


def _documents(kinds: dict[Leaf, str], source: Source) -> dict[str, bytes]:
    """The JSON files, and last the one that marks the checkpoint as whole."""
    strings = {v.name: v.value for v in kinds if isinstance(v, Value) and kinds[v] == "string"}
    metadata = source.metadata
    if not isinstance(metadata, dict | None):
        metadata = {"metadata": metadata}
    documents = {
        layout.STRINGS: strings,
        steps.STEP_FILE: layout.Step(_HANDLER, metadata or {}),
        outline.FILE: outline.of(kinds, metadata),
    }
    try:
        encoded = {name: msgspec.json.encode(d, enc_hook=str) for name, d in documents.items()}
    except (TypeError, ValueError) as cause:
        raise UnsupportedError(f"{source.path}: a value can't be JSON: {cause}") from cause
    return encoded | {steps.COMMIT_FILE: b"Exported by weft-orbax\n"}


def _notes(keys: list[ArrayInfo]) -> bytes:
    """What tells Orbax to wrap an array as PRNG keys."""
    notes = [layout.ArrayNotes(a.name, a.shape, a.shape, {"random_key_impl": a.prng}) for a in keys]
    return msgspec.json.encode(layout.Arrays([{"array_metadata": note} for note in notes]))


def _write_arrays(
    source: Source, targets: dict[ArrayInfo, str], kvstore: Any, options: Options, meter: Meter
) -> None:
    types = {array: dtypes.numpy_dtype(dtype, source.path) for array, dtype in targets.items()}
    stores = _create(kvstore, types)
    # TensorStore holds a batch twice more: as chunks, and compressed.
    most = blocks.budget(options) // 2
    wanted = (
        Block(array, box, dtype)
        for array, dtype in targets.items()
        for box in blocks.bands(
            array.shape, _cell(array.shape, types[array]), most // types[array].itemsize
        )
    )
    for batch in blocks.read_batches(source, wanted, most, meter):
        with meter.phase("write"):
            _wait(
                [
                    stores[array][tuple(slice(*span) for span in box)].write(
                        data.view(types[array]), can_reference_source_data_indefinitely=False
                    )
                    for (array, box, _), data in batch
                ]
            )
        meter.count(raw=sum(data.nbytes for _, data in batch))


def _cell(shape: geometry.Shape, dtype: np.dtype) -> geometry.Shape:
    return geometry.choose_cell(tuple((0, length) for length in shape), dtype.itemsize)


def _create(kvstore: Any, types: dict[Any, np.dtype]) -> dict[Any, Any]:
    """A new Zarr array for each leaf. They are opened together, so that one commit serves many."""
    pending = []
    for leaf, dtype in types.items():
        shape = leaf.shape if isinstance(leaf, ArrayInfo) else ()
        metadata = {"chunks": _cell(shape, dtype), "compressor": {"id": "zstd", "level": 1}}
        spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
        place = kvstore / f"{leaf.name}/"
        pending.append(tensorstore.open(spec, kvstore=place, dtype=dtype, shape=shape, create=True))
    return dict(zip(types, _wait(pending)))


def _wait(futures: list[Any]) -> list[Any]:
    # All must have ended before a failure is raised, or one could write after the clean-up.
    for future in futures:
        future.exception()
    return [future.result() for future in futures]
