import json
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import weft_orbax as weft
from weft_orbax.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def lines(self):
        """The output's lines, with single spaces between their columns."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in a temporary directory. Any exception but an exit fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
    return lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.fixture
def run(tmp_path, sharded):
    """A run with steps 9, 10 and 11, each with the items `model` and `opt`."""
    registry = weft.handler_registry(share=False)
    with ocp.CheckpointManager(tmp_path / "run", handler_registry=registry) as manager:
        for step in (9, 10, 11):
            model = {"w": sharded(np.arange(128, dtype=np.float32).reshape(8, 16) + step, "x", "y")}
            items = {"model": model, "opt": {"mu": np.ones(4), "step": step}}
            saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
            manager.save(step, args=ocp.args.Composite(**saves))
    return tmp_path / "run"


@pytest.fixture
def damage():
    def flip_a_bit(checkpoint):
        pack = next(checkpoint.glob("*.pack"))
        content = pack.read_bytes()
        pack.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))

    return flip_a_bit
