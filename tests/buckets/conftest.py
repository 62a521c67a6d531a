import numpy as np
import pytest

from weft_orbax.storage import open_folder


@pytest.fixture
def state():
    rng = np.random.default_rng(0)
    return {
        "w": rng.standard_normal((1024, 1536), np.float32),
        "b": rng.integers(0, 9, 64, np.int32),
    }


@pytest.fixture
def objects():
    """Gives {url: size} for the objects under a prefix whose names end in `suffix`."""

    def below(url, suffix=""):
        return {
            f"{folder.path}/{name}": len(folder.read(name, 1 << 30))
            for folder, names in open_folder(url).walk()
            for name in names
            if name.endswith(suffix)
        }

    return below
