import orbax.checkpoint as ocp
import pytest

import weft_orbax as weft


@pytest.fixture
def checkpointer():
    with weft.WeftCheckpointer() as made:
        yield made


@pytest.fixture
def saved(tmp_path, checkpointer):
    """Saves a state, and gives a function that restores it."""

    def save(state, **keywords):
        checkpointer.save(tmp_path / "saved", state, force=True, **keywords)
        checkpointer.wait_until_finished()
        return lambda *args, **fields: checkpointer.restore(tmp_path / "saved", *args, **fields)

    return save


@pytest.fixture
def manager(tmp_path):
    """Makes a manager of one run directory. Its `registry` is the one that it was given."""

    def make(weft_options=None, **options):
        registry = weft.handler_registry(**(weft_options or {}))
        options = ocp.CheckpointManagerOptions(**options)
        made = ocp.CheckpointManager(tmp_path / "run", options=options, handler_registry=registry)
        made.registry = registry
        return made

    return make
