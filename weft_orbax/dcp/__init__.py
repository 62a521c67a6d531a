"""Storage for torch.distributed.checkpoint (DCP)."""

try:
    import torch.distributed.checkpoint  # noqa: F401
except ImportError as cause:
    raise ImportError(
        "weft_orbax.dcp needs PyTorch 2.11 or later: pip install 'weft-orbax[torch]'"
    ) from cause

from weft_orbax.dcp.reader import WeftStorageReader
from weft_orbax.dcp.serving import iter_tensors, load_module
from weft_orbax.dcp.stager import WeftStager
from weft_orbax.dcp.writer import WeftStorageWriter

__all__ = ["WeftStager", "WeftStorageReader", "WeftStorageWriter", "iter_tensors", "load_module"]
