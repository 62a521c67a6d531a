import errno
import json
import os
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import numpy as as_numpy, safe_open, torch as as_torch

import weft_orbax as weft
from tests.safetensors.files import INDEX, contents, torch_contents, write_set
from weft_orbax.convert import blocks, staging
from weft_orbax.storage import local, open_folder

DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2""".split()  # noqa: SIM905


def load_all(folder, load=as_numpy.load_file):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load(file).items()}


@pytest.fixture
def state():
    rng = np.random.default_rng(0)
    layers = [{"kernel": rng.standard_normal((6, 10), np.float32)} for _ in range(3)]
    return {"params": {"layers": layers, "ids": np.arange(5)}, "mu": np.ones(3), "step": 4}


@pytest.fixture
def saved(tmp_path, state):
    weft.save(tmp_path / "saved", state)
    return tmp_path / "saved"


def test_every_dtype_and_the_metadata_survive_a_round_trip(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randint(
            2 if name == "bool" else 256, (3, 24), generator=generator, dtype=torch.uint8
        ).view(getattr(torch, name))
        for name in DTYPES
    } | {"scalar": torch.tensor(1.5), "odd": torch.ones(3, dtype=torch.int8), "": torch.ones(0, 2)}
    as_torch.save_file(tensors, tmp_path / "in.safetensors", {"author": "Zoë"})
    weft.import_checkpoint(tmp_path / "in.safetensors", tmp_path / "ours")
    assert weft.open(tmp_path / "ours")["float8_e5m2"].dtype == ml_dtypes.float8_e5m2
    weft.export_checkpoint(tmp_path / "ours", tmp_path / "out.safetensors")
    assert torch_contents(as_torch.load_file(tmp_path / "out.safetensors")) == torch_contents(
        tensors
    )
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"author": "Zoë"}


def test_arrays_larger_than_the_buffer_stream_through_it(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"wide": (1100, 9000), "long": (10_000_001,), "deep": (3, 1500, 2100)}
    arrays = {name: rng.integers(0, 999, shape, np.int32) for name, shape in shapes.items()}
    as_numpy.save_file(arrays, tmp_path / "in.safetensors")
    total = sum(x.nbytes for x in arrays.values())
    for convert, source, destination in (
        (weft.import_checkpoint, "in.safetensors", "ours"),
        (weft.export_checkpoint, "ours", "out.safetensors"),
    ):
        seen = []
        tracemalloc.start()
        stats = convert(
            tmp_path / source,
            tmp_path / destination,
            memory_limit=32 << 20,
            progress=lambda *pair, seen=seen: seen.append(pair),
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < total * 0.6
        assert stats.raw_bytes == total
        assert seen == sorted(seen) and seen[0][1] == total and seen[-1] == (total, total)
    assert contents(as_numpy.load_file(tmp_path / "out.safetensors")) == contents(arrays)


def test_an_import_shares_tiles_with_a_save_of_the_same_arrays(tmp_path, fresh_process):
    arrays = {"w": np.random.default_rng(0).standard_normal((2048, 2048), np.float32)}
    as_numpy.save_file(arrays, tmp_path / "in.safetensors")
    weft.save(tmp_path / "store/a", arrays, store_root=tmp_path / "store")
    fresh_process()
    stats = weft.import_checkpoint(
        tmp_path / "in.safetensors", tmp_path / "store/b", store_root=tmp_path / "store"
    )
    assert stats.shared_bytes == arrays["w"].nbytes


def test_import_holds_to_the_allowed_dtypes(tmp_path):
    arrays = write_set(tmp_path / "set")
    with pytest.raises(weft.MismatchError, match="step: the dtype int64 isn't among"):
        weft.import_checkpoint(
            tmp_path / "set", tmp_path / "new", allowed_dtypes=["float32", "float16", "uint8"]
        )
    with pytest.raises(weft.UnsupportedError, match="'F32' isn't a dtype"):
        weft.import_checkpoint(tmp_path / "set", tmp_path / "new", allowed_dtypes=["F32"])
    assert os.listdir(tmp_path) == ["set"]
    allowed = [x.dtype.name for x in arrays.values()]
    weft.import_checkpoint(
        tmp_path / "set", tmp_path / "new", allowed_dtypes=allowed, fingerprint="v"
    )
    assert contents(weft.open(tmp_path / "new", fingerprint="v").read()) == contents(arrays)


def test_import_replaces_a_checkpoint_only_when_told_to(tmp_path, saved):
    arrays = write_set(tmp_path / "set")
    with pytest.raises(weft.ExistsError, match="a checkpoint is here already"):
        weft.import_checkpoint(tmp_path / "set", saved)
    with pytest.raises(weft.ExistsError, match="holds other files"):
        weft.import_checkpoint(tmp_path / "set", tmp_path / "set", overwrite=True)
    weft.import_checkpoint(tmp_path / "set", saved, overwrite=True)
    assert contents(weft.open(saved).read()) == contents(arrays)


def test_a_sharded_export_has_an_index_that_matches(tmp_path, saved, state, caplog):
    weft.export_checkpoint(saved, tmp_path / "out", max_file_bytes=500)
    params = state["params"]
    expected = {f"params.layers.{i}.kernel": x["kernel"] for i, x in enumerate(params["layers"])}
    expected |= {"params.ids": params["ids"], "mu": state["mu"]}
    assert contents(load_all(tmp_path / "out")) == contents(expected)
    index = json.loads((tmp_path / "out" / INDEX).read_text())
    assert index["metadata"] == {"total_size": sum(x.nbytes for x in expected.values())}
    assert index["weight_map"] == {
        key: name
        for name in ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
        for key in as_numpy.load_file(tmp_path / "out" / name)
    }
    assert "leaves out step" in caplog.text


def test_export_selects_then_maps_then_casts(tmp_path, saved, state):
    mapping = weft.Mapping([weft.Rule("layers.{i}.kernel", "h.{i}.weight", "i o -> o i")])
    weft.export_checkpoint(
        saved, tmp_path / "out", select="params", mapping=mapping, dtype="bfloat16"
    )
    expected = {
        f"h.{i}.weight": torch.tensor(layer["kernel"]).T.contiguous().bfloat16()
        for i, layer in enumerate(state["params"]["layers"])
    } | {"ids": torch.arange(5)}
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
    assert torch_contents(load_all(tmp_path / "out", as_torch.load_file)) == torch_contents(
        expected
    )


@pytest.mark.parametrize(
    ("select", "names"), [("a", {"b.c", "d", "e.f"}), ("a.b", {"c"}), ("ab", {"ab"})]
)
def test_select_goes_by_dotted_name(tmp_path, select, names):
    x = np.ones(1)
    weft.save(tmp_path / "saved", {"a.b.c": x, "a": {"d": x}, "a.e": {"f": x}, "ab": x})
    weft.export_checkpoint(tmp_path / "saved", tmp_path / "out", select=select)
    assert load_all(tmp_path / "out").keys() == names


@pytest.mark.parametrize(
    ("tree", "arguments", "message"),
    [
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, {}, "a.b: 2 leaves have this name"),
        ({"q": np.ones(1, ml_dtypes.int4)}, {}, "q: safetensors has no dtype int4"),
        ({"__metadata__": np.ones(1)}, {}, "safetensors reserves this name"),
        ({"step": 1}, {}, "there are no arrays"),
        ({"params": np.ones(1)}, {"select": "param"}, "named param; try params"),
        ({"w": np.ones(1)}, {"dtype": "int8"}, "dtype must name a float type"),
        ({"w": np.ones(1)}, {"format": "onnx"}, "format must be"),
        ({"w": np.ones(1)}, {"max_file_bytes": 0}, "1 byte or more"),
        ({"blob": b"x"}, {"format": "orbax"}, "blob: Orbax can't store this bytes"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, tree, arguments, message):
    weft.save(tmp_path / "saved", tree)
    with pytest.raises(weft.WeftError, match=message):
        weft.export_checkpoint(tmp_path / "saved", tmp_path / "out", **arguments)
    assert os.listdir(tmp_path) == ["saved"]


def test_export_joins_a_config_and_replaces_nothing(tmp_path, saved):
    out = tmp_path / "out"
    out.mkdir()
    (out / "config.json").write_text("{}")
    weft.export_checkpoint(saved, out)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]
    before = (out / "model.safetensors").read_bytes()
    for destination in (out, out / "model.safetensors"):
        with pytest.raises(weft.ExistsError, match="model.safetensors exists"):
            weft.export_checkpoint(saved, destination, select="mu", max_file_bytes=1)
    with pytest.raises(weft.ExistsError, match="isn't empty"):
        weft.export_checkpoint(saved, out, format="orbax")
    with pytest.raises(weft.ExistsError, match="config.json: is a file"):
        weft.export_checkpoint(saved, out / "config.json")
    assert (out / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("format", ["safetensors", "orbax"])
@pytest.mark.parametrize("destination", ["new/out", "empty"])
def test_a_damaged_checkpoint_exports_nothing(tmp_path, saved, format, destination):
    (tmp_path / "empty").mkdir()
    (pack,) = saved.glob("*.pack")
    content = pack.read_bytes()
    pack.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(weft.CorruptError, match="is damaged"):
        weft.export_checkpoint(saved, tmp_path / destination, format=format, max_file_bytes=1)
    assert sorted(os.listdir(tmp_path)) == ["empty", "saved"]
    assert not os.listdir(tmp_path / "empty")


def test_a_failure_while_publishing_takes_back_what_had_appeared(tmp_path, saved, monkeypatch):
    (tmp_path / "out").mkdir()
    rename = os.rename

    def fail_on_the_index(old, new):
        if new.endswith(INDEX):
            assert len(load_all(tmp_path / "out")) == 5
            raise OSError(errno.EIO, "Input/output error")
        rename(old, new)

    monkeypatch.setattr(staging.os, "rename", fail_on_the_index)
    with pytest.raises(weft.StorageError, match="Input/output error"):
        weft.export_checkpoint(saved, tmp_path / "out", max_file_bytes=1)
    assert not os.listdir(tmp_path / "out")


@pytest.mark.parametrize("convert", ["import_checkpoint", "export_checkpoint"])
def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch, convert):
    write_set(tmp_path / "set")

    def full(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(local.LocalFile, "finish", full)
    with pytest.raises(weft.StorageError, match="new/out.*No space left"):
        getattr(weft, convert)(tmp_path / "set", tmp_path / "new/out")
    assert os.listdir(tmp_path) == ["set"]


def test_conversions_between_buckets(tmp_path, bucket, monkeypatch):
    arrays = write_set(tmp_path / "set")
    weft.import_checkpoint(tmp_path / "set", f"{bucket}/ours")
    weft.export_checkpoint(f"{bucket}/ours", f"{bucket}/set", max_file_bytes=200)
    weft.export_checkpoint(f"{bucket}/set", f"{bucket}/orbax", format="orbax")
    weft.import_checkpoint(f"{bucket}/orbax", tmp_path / "back")
    assert contents(weft.open(tmp_path / "back").read()) == contents(arrays)

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    for format in ("safetensors", "orbax"):
        with pytest.raises(KeyboardInterrupt):
            weft.export_checkpoint(
                tmp_path / "set", f"{bucket}/x", format=format, max_file_bytes=1, progress=interrupt
            )
        assert not any(open_folder(f"{bucket}/x").list())


def test_bands_cover_an_array_once_in_whole_cells():
    seen = np.zeros((5, 23, 17), int)
    for box in blocks.bands(seen.shape, (1, 4, 8), 100):
        seen[tuple(slice(*span) for span in box)] += 1
        assert box[1][0] % 4 == box[2][0] % 8 == 0
    assert (seen == 1).all()


def test_smollm_round_trip_gives_the_same_bits_and_logits(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    model = "HuggingFaceTB/SmolLM2-135M"
    weights, config = (hf_hub_download(model, f) for f in ("model.safetensors", "config.json"))
    snapshot = os.path.dirname(weights)
    weft.import_checkpoint(snapshot, tmp_path / "ours", allowed_dtypes=["bfloat16"])
    weft.export_checkpoint(tmp_path / "ours", tmp_path / "out", max_file_bytes=100_000_000)
    exported = load_all(tmp_path / "out", as_torch.load_file)
    assert torch_contents(exported) == torch_contents(as_torch.load_file(weights))

    shutil.copy(config, tmp_path / "out")
    tokens = torch.arange(100, 108)[None]
    with torch.no_grad():
        published, ours = (
            AutoModelForCausalLM.from_pretrained(path)(tokens).logits
            for path in (snapshot, tmp_path / "out")
        )
    assert torch.equal(published, ours)
    for name in ("ours", "out"):
        shutil.rmtree(tmp_path / name)
