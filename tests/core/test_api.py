import collections
import os
import subprocess
import sys
import tracemalloc

import blake3
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import weft_orbax as weft
from tests.fixtures.arrays import NARROW, WIDE, assert_same, random_bits

MIB = 1 << 20


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_every_dtype_and_shape_comes_back(tmp_path, compression):
    shapes = [(), (0,), (3, 0, 2), (1,), (70, 33), (2, 3, 4, 5, 6)]
    tree = {d: [random_bits(s, d, i) for i, s in enumerate(shapes)] for d in NARROW + WIDE}
    weft.save(tmp_path, tree, compression=compression)
    checkpoint = weft.open(tmp_path)
    checkpoint.verify()
    for dtype, arrays in checkpoint.read().items():
        for position, (actual, expected) in enumerate(zip(arrays, tree[dtype], strict=True)):
            assert_same(actual, expected)
            digest = blake3.blake3(expected.tobytes()).hexdigest()
            assert checkpoint[f"{dtype}.{position}"].digest() == digest


def test_any_memory_layout_is_saved_by_value(tmp_path):
    base = np.arange(2400 * 1100, dtype=np.float32).reshape(2400, 1100)
    tree = {
        "fortran": np.asfortranarray(base),
        "reversed": base[::-3, ::2],
        "broadcast": np.broadcast_to(base[0], (5, 1100)),
        "big_endian": base[:9].astype(">f4"),
    }
    weft.save(tmp_path, tree)
    for name, array in weft.open(tmp_path).read().items():
        assert_same(array, tree[name].astype(np.float32))


def test_structure_and_values_come_back(tmp_path):
    tree = {
        "text": "naïve \udc80",
        "keys": {0: b"\x00", "0": 2**80, ("a", 1): -1.5, None: 1j},
        "sequences": [(), [], {}, (None, True)],
    }
    point = collections.namedtuple("Point", "x y")(np.float16(1), 2)
    weft.save(tmp_path, tree | {"point": point}, metadata={"loss": 0.5})
    checkpoint = weft.open(tmp_path)
    assert repr(checkpoint.read()) == repr(tree | {"point": point._asdict()})
    assert checkpoint.metadata == {"loss": 0.5}
    assert checkpoint["keys", "0"] == 2**80
    with pytest.raises(weft.MismatchError, match="keys.0 is ambiguous"):
        checkpoint["keys.0"]
    with pytest.raises(KeyError, match="no leaf is named txt; did you mean text"):
        checkpoint["txt"]
    assert "text" in checkpoint and "txt" not in checkpoint


def test_an_array_acts_as_its_values(tmp_path):
    weft.save(tmp_path, {"step": np.asarray(3), "off": np.zeros(1), "w": np.arange(3)})
    checkpoint = weft.open(tmp_path)
    assert checkpoint["step"] == 3 and not checkpoint["off"]
    assert_same(checkpoint["w"] * 2, np.arange(3) * 2)
    with pytest.raises(TypeError, match="step is 0-d"):
        list(checkpoint["step"])


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    values = random_bits((3, 1100, 2100), "uint8")
    path = tmp_path_factory.mktemp("tiled")
    weft.save(path, {"x": values})
    return weft.open(path)["x"], values


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(hnp.basic_indices((3, 1100, 2100), allow_newaxis=True))
def test_slicing_agrees_with_numpy(tiled, index):
    array, values = tiled
    assert_same(array[index], values[index])


@pytest.mark.parametrize("index", [3, (0, 0, 0, 0), [0, 1], True, (..., ...)])
def test_a_bad_index_names_the_array(tiled, index):
    with pytest.raises(IndexError, match="x: "):
        tiled[0][index]


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    st.lists(st.integers(1, 2500), max_size=4), st.sampled_from(["uint8", "int16", "complex128"])
)
def test_large_shapes_come_back(tmp_path_factory, sides, dtype):
    while np.prod(sides) > 3e6:
        sides[int(np.argmax(sides))] //= 2
    values, path = random_bits(tuple(sides), dtype), tmp_path_factory.mktemp("large")
    weft.save(path, values)
    assert_same(weft.open(path).read(), values)


@pytest.mark.parametrize(
    ("form", "most"),
    [
        (lambda x: x.astype(ml_dtypes.bfloat16), 0.68),
        (lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32), 0.36),
        (lambda x: x, 0.85),
        (lambda x: (x * 1000).astype(np.int64) + 500, 0.15),
        (lambda x: random_bits(x.shape, "float32"), 1.005),
    ],
)
def test_stored_size(tmp_path, form, most):
    values = form(np.random.default_rng(0).normal(0, 0.02, (1500, 1500)).astype(np.float32))
    stats = weft.save(tmp_path, {"x": values})
    stored = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert stored <= most * values.nbytes
    assert (stats.raw_bytes, stats.written_bytes) == (values.nbytes, stored)


def test_a_leaf_larger_than_the_memory_limit_streams(tmp_path):
    values, limit = random_bits((6000, 8192), "float32"), 32 * MIB
    expected = blake3.blake3(values.view(np.uint8)).hexdigest()

    def peak(action):
        tracemalloc.start()
        try:
            return action(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(lambda: weft.save(tmp_path, {"x": values}, memory_limit=limit))[1] < limit
    array = weft.open(tmp_path, memory_limit=limit)["x"]
    restored, used = peak(lambda: array[...])
    assert used < values.nbytes + limit
    assert_same(restored, values)
    digest, used = peak(array.digest)
    assert digest == expected and used < limit


def test_progress_rises_to_the_total(tmp_path):
    values, calls = random_bits((3000, 1024), "float32"), []
    weft.save(tmp_path, values, progress=lambda *call: calls.append(call))
    saving, calls[:] = calls[:], []
    weft.open(tmp_path, progress=lambda *call: calls.append(call)).read()
    for seen in (saving, calls):
        assert len(seen) > 1 and seen == sorted(seen)
        assert seen[-1] == (values.nbytes, values.nbytes)


def test_overwriting_takes_consent_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    weft.save(tmp_path, {"x": np.zeros(3)})
    before, stale = set(os.listdir(tmp_path)), weft.open(tmp_path)
    with pytest.raises(weft.ExistsError, match="overwrite=True"):
        weft.save(tmp_path, {"x": np.ones(3)})
    weft.save(tmp_path, {"x": np.ones(3)}, overwrite=True)
    assert_same(weft.open(tmp_path)["x"], np.ones(3))
    assert before & set(os.listdir(tmp_path)) == {"notes.txt", "weft.root"}
    with pytest.raises(weft.CorruptError, match="x: .* replaced while it was being read"):
        stale.read()


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (object(), "a.b: a value of type object"),
        (np.array(["text"]), "a.b: arrays of dtype <U4"),
        (np.ma.masked_array([1], [True]), "a.b: a value of type MaskedArray"),
        ({frozenset(): 1}, "a.b: the dict key frozenset"),
    ],
)
def test_a_leaf_that_cannot_be_stored_is_named(tmp_path, leaf, message):
    with pytest.raises(weft.UnsupportedError, match=f"{tmp_path}/new: {message}"):
        weft.save(tmp_path / "new", {"a": {"b": leaf}})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"compresion": "none"}, {"compression": "gzip"}, {"threads": 0}, {"memory_limit": 1000}],
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(weft.UnsupportedError, match=next(iter(options))):
        weft.save(tmp_path, {"x": 1}, **options)


def test_the_switch_interval_is_put_back(tmp_path):
    before = sys.getswitchinterval()
    weft.save(tmp_path, np.zeros(3))
    assert sys.getswitchinterval() == before


def test_numpy_users_import_no_framework(tmp_path):
    script = (
        "import sys, numpy, weft_orbax as weft;"
        "weft.save(sys.argv[1], numpy.ones(3)); weft.open(sys.argv[1]).verify();"
        "print(sorted({'jax', 'torch', 'orbax', 'tensorstore'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"
