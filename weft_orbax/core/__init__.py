"""The format and the engine, free of JAX and torch. docs/architecture.md is the map."""
