import collections
import logging
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import weft_orbax as weft
from tests.dcp.support import (
    DTYPES,
    Payload,
    Wrapped,
    assert_same,
    fails,
    load,
    randn,
    save,
    single_process,
    zeros_like,
)
from weft_orbax.dcp import WeftStorageReader, WeftStorageWriter

pytestmark = single_process


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_every_dtype_keeps_its_bits(tmp_path, compression):
    rng = np.random.default_rng(0)
    raw = {
        name: rng.integers(2 if name == "bool" else 256, size=(7, 5 * d.itemsize), dtype=np.uint8)
        for name, d in DTYPES.items()
    }
    state = {name: torch.from_numpy(raw[name]).view(d) for name, d in DTYPES.items()}
    save(state, tmp_path, compression=compression)
    found = {name: np.zeros_like(data) for name, data in raw.items()}
    load({name: torch.from_numpy(found[name]).view(d) for name, d in DTYPES.items()}, tmp_path)
    np.testing.assert_equal(found, raw)
    assert weft.open(tmp_path)["bfloat16"][...].tobytes() == raw["bfloat16"].tobytes()
    with pytest.raises(weft.UnsupportedError, match="x2: NumPy and JAX have no dtype"):
        weft.open(tmp_path)["float4_e2m1fn_x2"][...]


def test_awkward_tensors_and_strided_targets(tmp_path):
    z = torch.complex(randn(4, 3), randn(4, 3, seed=1))
    state = {
        "zero_d": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.zeros(0, 3),
        "one_strided": randn(4, 4).bfloat16()[1:2, ::4],
        "transposed": randn(6, 9).t(),
        "expanded": randn(1, 5).expand(4, 5),
        "conjugate": z.conj(),
        "negated": z.conj().imag,
        "parameter": torch.nn.Parameter(randn(3)),
        "wrapped": Wrapped(randn(1500, 1100)),
    }
    save(state, tmp_path)
    expected = {k: v.detach().resolve_conj().resolve_neg() for k, v in state.items()}
    expected["wrapped"] = state["wrapped"].inner
    target = {k: torch.zeros(v.shape, dtype=v.dtype) for k, v in expected.items()}
    around = torch.zeros(18, 6)
    target["transposed"] = around[::2]
    target["conjugate"] = target["conjugate"].conj()
    target["parameter"] = torch.nn.Parameter(torch.zeros(3))
    assert_same(load(target, tmp_path), expected)
    assert not around[1::2].any()


def test_the_tree_is_kept(tmp_path):
    save({"model": {"a.b": randn(2)}, "list": [randn(1), {"lr": 0.5}], "step": 3}, tmp_path)
    np.testing.assert_equal(
        weft.open(tmp_path).read(),
        {"model": {"a.b": randn(2).numpy()}, "list": [randn(1).numpy(), {"lr": 0.5}], "step": 3},
    )


class Casting(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, object):
        found = super().transform_object(write_item, object)
        return found.bfloat16() if isinstance(found, torch.Tensor) else found


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, Casting])
def test_plain_values_are_data(tmp_path, planner):
    values = {
        "step": 2**70,
        "betas": (0.9, 0.999),
        "none": None,
        "text": "é",
        "blobs": [b"", b"\xff\x00"],
        "sets": ({1}, frozenset("a"), collections.Counter("aab"), 1j),
        "python_rng": random.Random(1).getstate(),
        "numpy_rng": np.random.RandomState(1).get_state(),
        "numpy": (np.float32(2), np.arange(6).reshape(2, 3).T),
    }
    save(values | {"w": randn(3)}, tmp_path, planner())
    np.testing.assert_equal(load(dict.fromkeys(values), tmp_path), values)
    checkpoint = weft.open(tmp_path)
    assert checkpoint["betas"] == (0.9, 0.999)
    assert checkpoint["w"].dtype == (ml_dtypes.bfloat16 if planner is Casting else np.float32)


def test_other_objects_need_allow_pickle(tmp_path):
    ran = tmp_path / "ran"
    save({"extra": {"hook": Payload(ran)}, "w": randn(2)}, tmp_path / "a")
    assert_same(load({"w": torch.zeros(2)}, tmp_path / "a"), {"w": randn(2)})
    with fails(weft.UnsupportedError, "extra.hook: a pickled object.*allow_pickle=True"):
        load({"extra": {"hook": None}}, tmp_path / "a")
    assert not ran.exists()
    load({"extra": {"hook": None}}, tmp_path / "a", allow_pickle=True)
    assert ran.exists()


def test_scalars_cross_between_numbers_and_tensors(tmp_path):
    tree = {"a": np.array(7, np.int32), "b": 0.1, "c": np.float16(2), "d": 5, "betas": (0.9, 0.5)}
    weft.save(tmp_path, tree)
    b = torch.tensor(0.0)
    found = load({"a": 0, "b": b, "c": None, "d": 0, "betas": (0, 0)}, tmp_path)
    assert found == {"a": 7, "b": torch.tensor(0.1), "c": 2, "d": 5, "betas": (0.9, 0.5)}
    assert [type(found[k]) for k in "acd"] == [int, np.float16, int]
    assert found["b"] is b
    found = load({k: torch.tensor(0) for k in "acd"}, tmp_path)
    assert_same(found, {"a": torch.tensor(7), "c": torch.tensor(2), "d": torch.tensor(5)})
    with fails(weft.MismatchError, "b: .*0.1 would change as int64"):
        load({"b": torch.tensor(0)}, tmp_path)
    with fails(weft.MismatchError, r"d: saved as int, target is torch.float32\[2\]"):
        load({"d": torch.zeros(2)}, tmp_path)
    with fails(weft.MismatchError, r"a: saved as int32\[\], target is str"):
        load({"a": "text"}, tmp_path)


def test_casts(tmp_path, caplog):
    odd = np.array([0.5, 1.25], ml_dtypes.float8_e3m4)
    weft.save(tmp_path, {"f": randn(50).numpy(), "i": np.array([1, 300]), "odd": odd})
    with caplog.at_level(logging.WARNING, "weft_orbax"):
        target = {"f": torch.zeros(50).bfloat16(), "i": torch.zeros(2).short(), "odd": randn(2)}
        found = load(target, tmp_path)
    assert_same(found["f"], randn(50).bfloat16())
    assert (found["i"].tolist(), found["odd"].tolist()) == ([1, 300], [0.5, 1.25])
    assert "narrowing 'f' from float32 to bfloat16" in caplog.text
    with fails(weft.MismatchError, "i: .*300 would change as int8"):
        load({"i": torch.zeros(2, dtype=torch.int8)}, tmp_path)
    with fails(weft.UnsupportedError, "odd: torch has no dtype float8_e3m4"):
        _load_state_dict_from_keys({"odd"}, storage_reader=WeftStorageReader(tmp_path))


def test_loading_with_no_target(tmp_path):
    state = {"m": {"w": randn(2, 2), "n": torch.tensor(3)}, "list": [randn(1), 2], "step": 4}
    save(state, tmp_path)
    assert_same(_load_state_dict_from_keys(storage_reader=WeftStorageReader(tmp_path)), state)


def test_chosen_keys_read_only_their_bytes(tmp_path):
    save({"small": randn(100, 100), "large": randn(1000, 1000)}, tmp_path)
    seen = []
    reader = WeftStorageReader(progress=lambda *progress: seen.append(progress))
    dcp.load({"small": torch.zeros(100, 100)}, storage_reader=reader, checkpoint_id=tmp_path)
    assert reader.stats.read_bytes < 41_000
    assert seen[-1] == (40_000, 40_000)


def test_loads_that_dont_fit_raise(tmp_path):
    save({"w": randn(300, 300), "a.b": randn(1)}, tmp_path / "a", fingerprint="one")
    with fails(RuntimeError, "Missing key.*other"):
        load({"other": torch.zeros(1)}, tmp_path / "a")
    with fails(ValueError, "Size mismatch.*for w"):
        load({"w": torch.zeros(300, 301)}, tmp_path / "a")
    with fails(weft.MismatchError, "saved with fingerprint 'one', expected 'two'"):
        load({}, tmp_path / "a", fingerprint="two")
    with fails(weft.NotFoundError, "nowhere: no checkpoint here"):
        load({"w": torch.zeros(1)}, tmp_path / "nowhere")
    with pytest.raises(weft.NotFoundError):
        WeftStorageReader(tmp_path / "nowhere").read_metadata()
    with fails(RuntimeError, "more than one element"):
        load({"w": torch.zeros(1, 300).expand(300, 300)}, tmp_path / "a")

    weft.save(tmp_path / "b", {"a.b": np.ones(1), "a": {"b": np.zeros(1)}})
    with fails(weft.MismatchError, "a.b is ambiguous"):
        load({"a.b": torch.zeros(1)}, tmp_path / "b")

    pack = max((tmp_path / "a").glob("*.pack"), key=lambda file: file.stat().st_size)
    content = bytearray(pack.read_bytes())
    content[5000] ^= 1
    pack.write_bytes(content)
    with fails(weft.CorruptError, "w: the tile at byte"):
        load({"w": torch.zeros(300, 300)}, tmp_path / "a")


def test_a_mapping_must_use_every_leaf(tmp_path):
    save({"old": randn(2, 3), "spare": randn(1), "empty": torch.zeros(0)}, tmp_path)
    mapping = weft.Mapping([weft.Rule("old", "new", "a b -> b a")])
    with fails(weft.MismatchError, r"spare: saved as float32\[1\], and not in the target\nPass"):
        load({"new": torch.zeros(3, 2)}, tmp_path, mapping=mapping)
    found = load({"new": torch.zeros(3, 2)}, tmp_path, mapping=mapping, partial=True)
    assert_same(found["new"], randn(2, 3).t())
    found = load({"new": torch.zeros(3, 2), "spare": torch.zeros(1)}, tmp_path, mapping=mapping)
    assert_same(found["spare"], randn(1))


def test_autograd_notices_a_load(tmp_path):
    save({"w": randn(3)}, tmp_path)
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    load({"w": weight}, tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_targets_off_the_host_fill_through_bounded_buffers(tmp_path, monkeypatch):
    state = {"big": randn(3000, 2100), "small": randn(7, seed=1), "step": torch.tensor(4.0)}
    save(state, tmp_path)
    inner = zeros_like(state) | {"small": torch.zeros(7).bfloat16()}
    sizes, empty = [], torch.empty

    def watched(*args, **kwargs):
        sizes.append((tensor := empty(*args, **kwargs)).nbytes)
        return tensor

    monkeypatch.setattr(torch, "empty", watched)
    load({name: Wrapped(tensor) for name, tensor in inner.items()}, tmp_path, memory_limit=32 << 20)
    assert_same(inner, state | {"small": state["small"].bfloat16()})
    assert 0 < sum(sizes) <= 16 << 20


def test_bad_arguments():
    with pytest.raises(weft.UnsupportedError, match="unknown option thread_count"):
        WeftStorageWriter("a", thread_count=2)
    with pytest.raises(weft.UnsupportedError, match="spread_replicas must be"):
        WeftStorageReader("a", spread_replicas="yes")
    with pytest.raises(weft.UnsupportedError, match="mapping must be a weft.Mapping"):
        WeftStorageReader("a", mapping={"a": "b"}).read_metadata()
    with fails(weft.UnsupportedError, "give WeftStorageWriter a path"):
        dcp.save({"w": randn(1)}, storage_writer=WeftStorageWriter())


def test_imports():
    script = """
import sys
sys.modules["torch"] = None
try:
    import weft_orbax.dcp
except ImportError as error:
    print(error)
del sys.modules["torch"]
import weft_orbax.dcp
assert "jax" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "weft-orbax[torch]" in done.stdout
