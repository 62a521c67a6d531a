"""For Orbax's v1 API: `with weft_orbax.v1.context(): ocp.save(path, state)`."""

from weft_orbax.orbax.v1 import WeftCheckpointableHandler, context, stats

__all__ = ["WeftCheckpointableHandler", "context", "stats"]
