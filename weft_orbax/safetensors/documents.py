"""The JSON in headers and indexes."""

import collections
import json
from typing import Any, TypeVar

import msgspec

from weft_orbax.errors import CorruptError

T = TypeVar("T")

MAX_BYTES = 100_000_000
"""The limit that the format sets for a header. We hold an index to it too."""


def parse(content: bytes, where: str) -> dict[str, Any]:
    """A JSON object. A repeated key is an error, as readers disagree on which one counts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
            raise CorruptError(f"{where}: {key}: the key is there twice")
        return found

    try:
        document = json.loads(content, object_pairs_hook=unique)
        msgspec.json.encode(document)  # JSON can spell half a surrogate pair; no name can hold one.
    except (ValueError, RecursionError) as cause:
        raise CorruptError(f"{where}: not valid JSON ({cause})") from cause
    return typed(document, dict[str, Any], where)


def typed(document: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as cause:
        raise CorruptError(f"{where}: malformed ({cause})") from cause
