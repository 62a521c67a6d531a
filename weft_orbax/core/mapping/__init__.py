"""Showing a checkpoint under another model's names and layouts. See docs/mapping.md."""

from weft_orbax.core.mapping.rule import Rule
from weft_orbax.core.mapping.view import Mapping

__all__ = ["Mapping", "Rule"]
