"""Fast, small, verified sharded checkpoints for Orbax and torch DCP."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use: JAX takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
