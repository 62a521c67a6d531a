import pytest

from tests.store.disk import Disk
from weft_orbax.core.store import collect


@pytest.fixture(autouse=True)
def no_rest_between_collections(monkeypatch):
    """Whether a save collects then doesn't depend on how busy the machine is."""
    monkeypatch.setattr(collect, "_QUICK", float("inf"))


@pytest.fixture
def disk():
    with Disk().mounted() as mounted:
        yield mounted


@pytest.fixture(params=[True, False], ids=["links", "no-links"])
def links(request, disk):
    disk.links = request.param
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "delta"])
def delta(request):
    return request.param


@pytest.fixture
def root(tmp_path):
    return tmp_path.resolve() / "team"


@pytest.fixture
def options(root, delta):
    """Those of a save to the store at `root`."""
    return {"store_root": root, "delta": delta, "threads": 1}
