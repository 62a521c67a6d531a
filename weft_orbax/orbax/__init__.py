"""The Orbax adapters. They translate between JAX and the core."""
