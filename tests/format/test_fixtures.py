"""Every release must read the committed checkpoints, and write what the plain reader reads."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

import weft_orbax as weft
from tests.format import contents, make_fixtures, plain_reader
from tests.format.contents import FIXTURES, as_bits, as_numpy
from tests.format.editing import edited
from tests.format.plain_reader import Bits, PlainReader
from weft_orbax.core import dtypes

EXPECTED = contents.expected()


def read_plainly(folder):
    reader = PlainReader(folder)
    # The repr tells a tuple from a list, and True from 1.
    return reader, {name: repr(reader.leaf(at)) for at, name in enumerate(reader.names)}


def assert_plainly_whole(top):
    met = {}
    for name, leaves in EXPECTED.items():
        reader, found = read_plainly(top / name)
        assert found == {key: repr(leaf) for key, leaf in leaves.items()}, name
        met[name] = reader.met
    assert met["numpy"] >= {"1 planes", "2 planes", "4 planes", "8 planes", "raw", "zstd"}
    assert met["uncompressed"] == {"1 planes", "raw", "part 0"}
    assert "grid" in met["grid"]
    assert met["orbax/5/default"] & met["dcp"] >= {"part 0", "part 1"}
    assert "delta" in met["delta"]
    assert met["store/second/2"] >= {"store", "delta"}
    assert PlainReader(top / "store/first/1").part(0) == PlainReader(top / "store/second/1").part(0)
    assert PlainReader(top / "numpy").metadata == contents.METADATA


def test_the_plain_reader_decodes_the_fixtures():
    assert_plainly_whole(FIXTURES)


def test_the_plain_reader_decodes_what_each_adapter_writes_now(tmp_path):
    make_fixtures.make(tmp_path / "new")
    assert_plainly_whole(tmp_path / "new")


@pytest.mark.parametrize("name", EXPECTED)
def test_the_package_decodes_the_fixtures(name):
    checkpoint = weft.open(FIXTURES / name)
    checkpoint.verify()
    assert sorted(checkpoint) == sorted(EXPECTED[name])
    for key, leaf in EXPECTED[name].items():
        found = checkpoint[key]
        if not isinstance(leaf, Bits):
            assert repr(found) == repr(leaf), key
            continue
        assert (found.info.dtype, found.shape) == leaf[:2], key
        assert found.digest() == blake3(leaf.content).hexdigest(), key
        if leaf.dtype not in contents.TORCH_ONLY:
            assert as_bits(np.asarray(found)) == leaf, key


def test_containers_metadata_and_shardings_are_kept():
    checkpoint = weft.open(FIXTURES / "numpy", fingerprint="fixture")
    assert checkpoint.metadata == contents.METADATA
    assert repr(checkpoint.read()) == repr(contents.numpy_tree())
    step = weft.open(FIXTURES / "orbax/5/default")
    sharding = step["params.weights"].sharding
    assert (sharding.mesh, sharding.spec) == ((2, 2), (("data",), ("model",)))
    assert step["key"].info.prng == "threefry2x32"


def test_both_readers_find_a_store_where_it_was_saved(tmp_path):
    step = shutil.copytree(FIXTURES / "store/second/2", tmp_path / "step")
    with edited(step / "weft.root") as root:
        root["store"][1] = str(FIXTURES / "store")
    tuned = EXPECTED["store/second/2"]["tuned"]
    assert read_plainly(step)[1]["tuned"] == repr(tuned)
    np.testing.assert_array_equal(weft.open(step)["tuned"], as_numpy(tuned))


def test_the_document_and_the_plain_reader_know_every_dtype():
    text = (Path(__file__).parents[2] / "docs/format.md").read_text()
    documented = {}
    for size, row in re.findall(r"^\| (\d+)[^|]*\|(.*)\|$", text, re.MULTILINE):
        names = re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", row))
        for stem, last in re.findall(r"` to `(\D+)(\d)`", row):
            names += [f"{stem}{bits}" for bits in range(1, int(last))]
        documented |= dict.fromkeys(names, int(size))
    assert documented == dtypes.ITEMSIZE
    assert documented == {name: plain_reader.element_size(name) for name in documented}
