"""Dotted names with placeholders: `{layer}` within one key, `{rest...}` across several."""

import re
from collections.abc import Collection, Mapping

from weft_orbax.errors import UnsupportedError

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)(\.\.\.)?\}", re.ASCII)


def placeholders(pattern: str) -> list[str]:
    names = [match[1] for match in _PLACEHOLDER.finditer(pattern)]
    if re.search("[{}]", _PLACEHOLDER.sub("", pattern)) or len(set(names)) < len(names):
        raise UnsupportedError(f"{pattern!r} has a stray brace, or repeats a placeholder")
    return names


def matcher(pattern: str, numbered: Collection[str]) -> re.Pattern[str]:
    """An expression with a group for each placeholder. Those in `numbered` match only numbers."""
    *pieces, tail = _PLACEHOLDER.split(pattern)
    expression = ""
    for text, name, dots in zip(pieces[::3], pieces[1::3], pieces[2::3]):
        body = "[0-9]+" if name in numbered else ".+" if dots else "[^.]+"
        expression += f"{re.escape(text)}(?P<{name}>{body})"
    return re.compile(expression + re.escape(tail), re.DOTALL)


def spell(pattern: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), pattern)
