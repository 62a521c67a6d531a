import os

import pytest

# Before JAX or a cloud client is imported. Child processes inherit these.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

pytest_plugins = ["tests.fixtures.processes", "tests.fixtures.servers"]


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """Each test starts as a process that has seen no checkpoint. Call it to start over."""
    from weft_orbax.core import known

    def restart():
        monkeypatch.setattr(known, "_sightings", [])

    restart()
    return restart
