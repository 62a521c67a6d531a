"""The wrapper around every metadata file: kind, format version, MessagePack body, checksum."""

import struct
from typing import TypeVar

import msgspec
from blake3 import blake3

from weft_orbax.errors import CorruptError, LimitError, UnsupportedError, VersionError
from weft_orbax.storage import Folder

T = TypeVar("T", bound=msgspec.Struct)

FORMAT = 1
MAX_BYTES = 1 << 30

_HEADER = struct.Struct("<4s4sI")
_CHECKSUM = 32


def _kind(body: type) -> bytes:
    return body.__name__[:4].upper().encode()


def seal(body: msgspec.Struct, where: str) -> bytes:
    try:
        content = _HEADER.pack(b"WEFT", _kind(type(body)), FORMAT) + msgspec.msgpack.encode(body)
    except (UnicodeError, OverflowError) as cause:
        raise UnsupportedError(f"{where}: a name or key can't be stored ({cause})") from cause
    if len(content) + _CHECKSUM > MAX_BYTES:
        raise LimitError(f"{where}: over 1 GiB of metadata; save large values as arrays")
    return content + blake3(content).digest()


def checksum(content: bytes) -> bytes:
    return content[-_CHECKSUM:]


def unseal(content: bytes, body: type[T], where: str) -> T:
    covered = memoryview(content)[:-_CHECKSUM]
    if len(covered) < _HEADER.size or blake3(covered).digest() != checksum(content):
        raise CorruptError(f"{where}: damaged, cut or extended (its checksum doesn't match)")
    magic, kind, version = _HEADER.unpack_from(covered)
    if (magic, kind) != (b"WEFT", _kind(body)) or not version:
        raise CorruptError(f"{where}: not a {body.__name__.lower()} file")
    if version > FORMAT:
        raise VersionError(
            f"{where}: in format {version}, and this release reads up to {FORMAT}; "
            "upgrade weft-orbax"
        )
    try:
        return msgspec.msgpack.decode(covered[_HEADER.size :], type=body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as cause:
        raise CorruptError(f"{where}: malformed ({cause})") from cause


def load(folder: Folder, name: str, body: type[T]) -> T | None:
    """None if there is no such file."""
    try:
        return unseal(folder.read(name, MAX_BYTES + 1), body, f"{folder.path}/{name}")
    except (FileNotFoundError, NotADirectoryError):
        return None


def store(folder: Folder, name: str, body: msgspec.Struct, durable: bool = True) -> None:
    folder.replace(name, seal(body, f"{folder.path}/{name}"), durable)
