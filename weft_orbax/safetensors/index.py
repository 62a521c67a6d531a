"""Sets of safetensors files: which set a path means, and the index that ties one together."""

import contextlib
import posixpath
import re
from collections.abc import Sequence

import msgspec

from weft_orbax.core import workers
from weft_orbax.core.options import Options
from weft_orbax.errors import CorruptError, LimitError, UnsupportedError
from weft_orbax.safetensors import documents, header
from weft_orbax.safetensors.header import File
from weft_orbax.storage import Folder, PathLike

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
MODEL = "model" + SUFFIX
MODEL_INDEX = "model" + INDEX_SUFFIX

_NUMBERED = re.compile(r"-\d+(-of-\d+\.safetensors)\Z")
_MOST_FAULTS = 10


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def is_weights(name: str) -> bool:
    # Hidden files include the "._" companions that macOS leaves on shared disks.
    return name.endswith((SUFFIX, INDEX_SUFFIX)) and not name.startswith(".")


def split(path: PathLike, options: Options) -> tuple[Folder, str]:
    """A file's folder and name. A link stays unresolved: in a cache, its neighbours matter."""
    above, name = posixpath.split(str(path))
    return options.folder(above or "."), name


def find(path: PathLike, options: Options) -> tuple[Folder, str] | None:
    """The safetensors file or index that `path` is, or that it holds."""
    folder = options.folder(path)
    if any(listing := folder.list()):
        name = _choose(folder, sorted(filter(is_weights, listing.files)))
        return (folder, name) if name else None
    if folder.parent() is None:
        return None
    folder, name = split(path, options)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        start = header.read_start(folder, name)[0] if name else b""
        if name.endswith((SUFFIX, ".json")) or header.starts_like_one(start):
            return folder, name
    return None


def _choose(folder: Folder, names: list[str]) -> str | None:
    choices = [name for name in names if not _NUMBERED.search(name)]
    if len(choices) < len(names) and not any(name.endswith(INDEX_SUFFIX) for name in names):
        shard = next(name for name in names if name not in choices)
        raise CorruptError(f"{folder.path}: {shard} is one of a set whose index is missing")
    choices = (
        [name for name in choices if name in (MODEL, MODEL_INDEX)]
        or [name for name in choices if name.endswith(INDEX_SUFFIX)]
        or choices
    )
    if choices == [MODEL, MODEL_INDEX] and MODEL in _weight_map(folder, MODEL_INDEX).values():
        return MODEL_INDEX
    if len(choices) > 1:
        raise UnsupportedError(
            f"{folder.path}: holds {' and '.join(choices[:5])}; give the path of the one you mean"
        )
    return choices[0] if choices else None


def read_files(folder: Folder, name: str) -> list[File]:
    """The file, or the files of the index once they are known to agree with it."""
    if not name.endswith(".json"):
        return [header.read_file(folder, name)]
    listed = _weight_map(folder, name)
    files = workers.request_each(
        folder, lambda file: header.read_file(folder, file), sorted(set(listed.values()))
    )
    if faults := _disagreements(listed, files) + _left_out(folder, files):
        lines = [f"{folder.path}/{name} doesn't match its files:", *faults[:_MOST_FAULTS]]
        if len(faults) > _MOST_FAULTS:
            lines.append(f"and {len(faults) - _MOST_FAULTS} more")
        raise CorruptError("\n  ".join(lines))
    return files


def _weight_map(folder: Folder, name: str) -> dict[str, str]:
    where = f"{folder.path}/{name}"
    try:
        content = folder.read(name, documents.MAX_BYTES + 1)
    except FileNotFoundError as cause:
        raise CorruptError(f"{where} is missing, or is a link to nothing") from cause
    if len(content) > documents.MAX_BYTES:
        raise LimitError(f"{where}: an index of over 100 MB")
    listed = documents.typed(documents.parse(content, where), _Index, where).weight_map
    if not listed:
        raise CorruptError(f"{where}: lists no arrays")
    for key, file in listed.items():
        listed[key] = plain = posixpath.normpath(file)
        if plain.split("/")[0] in ("", ".", "..") or not plain.isprintable():
            raise CorruptError(f"{where}: {key}: {file!r} isn't a file in the index's directory")
    return listed


def _left_out(folder: Folder, files: Sequence[File]) -> list[str]:
    """Faults for files that are numbered as part of the set, and that the index doesn't name."""
    used = {file.name for file in files}
    sets = {_NUMBERED.sub(r"\1", name) for name in used if _NUMBERED.search(name)}
    unused = sorted({*folder.list().files} - used) if sets else []
    return [
        f"{name}: the index lists nothing in it"
        for name in unused
        if _NUMBERED.sub(r"\1", name) in sets
    ]


def _disagreements(listed: dict[str, str], files: Sequence[File]) -> list[str]:
    homes: dict[str, list[str]] = {key: [] for key in listed}
    for file in files:
        for array in file.offsets:
            homes.setdefault(array.name, []).append(file.name)
    faults = []
    for key, found in homes.items():
        if len(found) > 1:
            faults.append(f"{key}: is in both {found[0]} and {found[1]}")
        elif key not in listed:
            faults.append(f"{key}: is in {found[0]}, and the index doesn't list it")
        elif found != [listed[key]]:
            faults.append(f"{key}: is listed in {listed[key]}, which doesn't hold it")
    return faults
