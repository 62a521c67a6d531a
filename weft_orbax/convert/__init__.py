"""Moving checkpoints between our format and others, through a bounded buffer."""

from weft_orbax.convert.exporting import export_checkpoint
from weft_orbax.convert.importing import import_checkpoint

__all__ = ["export_checkpoint", "import_checkpoint"]
