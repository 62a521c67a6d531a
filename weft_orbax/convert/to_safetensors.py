"""Writing a source as one safetensors file, or as a directory of them with an index."""

import contextlib
import json
import logging
from typing import Any

import msgspec
import numpy as np

from weft_orbax.convert import blocks, staging
from weft_orbax.convert.blocks import Block
from weft_orbax.core import geometry
from weft_orbax.core.leaves import ArrayInfo, Value
from weft_orbax.core.matching import is_empty
from weft_orbax.core.options import Options
from weft_orbax.core.source import Source
from weft_orbax.core.stats import Meter
from weft_orbax.errors import ExistsError, MismatchError, UnsupportedError, printable
from weft_orbax.safetensors import header, index
from weft_orbax.storage import Folder, PathLike

_log = logging.getLogger("weft_orbax")

Contents = dict[ArrayInfo, ArrayInfo]
"""Each array of the source, and the same as it is to be written."""


def write_safetensors(
    source: Source,
    targets: dict[ArrayInfo, str],
    destination: PathLike,
    max_file_bytes: int,
    options: Options,
    meter: Meter,
) -> None:
    arrays = {array: msgspec.structs.replace(array, dtype=to) for array, to in targets.items()}
    _check(source, arrays)
    if str(destination).endswith(index.SUFFIX):
        folder, name = index.split(destination, options)
        files = {name: arrays}
    else:
        folder = options.folder(destination)
        # Loaders pick weights by name, so an old file could win over the new ones.
        if old := sorted(filter(index.is_weights, folder.list().files)):
            raise ExistsError(f"{folder.path}/{old[0]} exists; remove it, or export elsewhere")
        files = _share_out(arrays, max_file_bytes)
    metadata = _metadata(source.metadata)
    with staging.staged(folder, [*files, index.MODEL_INDEX] if len(files) > 1 else [*files]) as to:
        for name, contents in files.items():
            _write_file(source, contents, metadata, to, name, options, meter)
        if len(files) > 1:
            to.replace(index.MODEL_INDEX, _index(files))
    if left := [v.name for v in source.leaves if isinstance(v, Value) and not is_empty(v)]:
        more = f" and {len(left) - 5} more" if len(left) > 5 else ""
        listed = printable(", ".join(left[:5]))
        _log.warning("safetensors holds only arrays, so the export leaves out %s%s", listed, more)


def _check(source: Source, arrays: Contents) -> None:
    if not arrays:
        raise MismatchError(f"{source.path}: there are no arrays to export")
    for array in arrays.values():
        where = f"{source.path}: {array.name}"
        if array.dtype not in header.CODES:
            raise UnsupportedError(
                f"{where}: safetensors has no dtype {array.dtype}; select a subtree without it"
            )
        if array.name == header.METADATA:
            raise UnsupportedError(f"{where}: safetensors reserves this name; map it to another")


def _share_out(arrays: Contents, most: int) -> dict[str, Contents]:
    """Files under the names that Hugging Face's loaders look for. An array is never split."""
    groups: list[Contents] = []
    room = -1
    for array, written in arrays.items():
        if written.nbytes > room:
            groups.append({})
            room = most
        groups[-1][array] = written
        room -= written.nbytes
    if len(groups) == 1:
        return {index.MODEL: arrays}
    return {
        f"model-{number:05}-of-{len(groups):05}{index.SUFFIX}": group
        for number, group in enumerate(groups, 1)
    }


def _metadata(saved: Any) -> dict[str, str]:
    """The format's metadata is text by text, so other values become JSON."""
    if not isinstance(saved, dict):
        saved = {} if saved is None else {"metadata": saved}

    def text(value: Any) -> str:
        return (
            value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
        )

    try:
        return {str(key): text(value) for key, value in saved.items()} or {"format": "pt"}
    except (TypeError, ValueError) as cause:
        raise UnsupportedError(f"the custom metadata can't be written as JSON: {cause}") from cause


def _index(files: dict[str, Contents]) -> bytes:
    document = {
        "metadata": {"total_size": sum(a.nbytes for held in files.values() for a in held.values())},
        "weight_map": {array.name: name for name, held in files.items() for array in held},
    }
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def _write_file(
    source: Source,
    contents: Contents,
    metadata: dict[str, str],
    folder: Folder,
    name: str,
    options: Options,
    meter: Meter,
) -> None:
    # The widest elements first, so that every array is aligned with no padding.
    ordered = sorted(contents.items(), key=lambda pair: -pair[1].itemsize)
    start = header.encode((written for _, written in ordered), metadata, source.path)
    most = blocks.budget(options)
    wanted = (
        Block(array, box, written.dtype)
        for array, written in ordered
        if array.nbytes
        for box in geometry.slabs(array.shape, most // written.itemsize)
    )
    with contextlib.closing(folder.create(name)) as file:
        file.append([start])
        meter.count(written=len(start))
        for batch in blocks.read_batches(source, wanted, most, meter):
            with meter.phase("write"):
                file.append([data.reshape(-1).view(np.uint8).data for _, data in batch])
            size = sum(data.nbytes for _, data in batch)
            meter.count(raw=size, written=size)
        with meter.phase("write"):
            file.finish()
