"""A store: packs shared under one root, and the protocol that collects them safely."""
