import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import weft_orbax as weft
from tests.safetensors.files import (
    FIRST,
    INDEX,
    SECOND,
    contents,
    edit_index,
    entry,
    raw,
    write_set,
)
from weft_orbax.core.options import Options
from weft_orbax.core.source import Request
from weft_orbax.core.stats import Meter
from weft_orbax.safetensors import source
from weft_orbax.sources import open_source
from weft_orbax.storage import open_folder


@pytest.mark.parametrize("name", ["", INDEX])
def test_a_set_opens_by_directory_or_index(tmp_path, name):
    arrays = write_set(tmp_path)
    checkpoint = weft.open(tmp_path / name)
    assert contents(checkpoint.read()) == contents(arrays)
    assert checkpoint.metadata == {"format": "pt", "licence": "MIT"}
    checkpoint.verify()


@pytest.mark.parametrize("name", ["model.safetensors", "adapter.safetensors", "0a1b2c"])
def test_one_file_opens_under_any_name(tmp_path, monkeypatch, name):
    save_file({"w": np.arange(6)}, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert weft.open(name)["w"][2:4].tolist() == [2, 3]


def test_a_cache_snapshot_opens_through_its_links(tmp_path):
    arrays = write_set(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for number, name in enumerate([FIRST, SECOND, INDEX]):
        (tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    for path in (snapshot, snapshot / INDEX):
        assert contents(weft.open(path).read()) == contents(arrays)
    (tmp_path / "blobs/1").unlink()
    with pytest.raises(weft.CorruptError, match=f"{SECOND} is missing, or is a link to nothing"):
        weft.open(snapshot)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(dict(reversed(json.loads(text).items())), sort_keys=True).encode(),
        lambda text: text.replace('"model-', '"./model-').encode(),
    ],
)
def test_an_index_may_be_spelled_in_other_ways(tmp_path, respell):
    arrays = write_set(tmp_path)
    (tmp_path / INDEX).write_bytes(respell((tmp_path / INDEX).read_text()))
    assert contents(weft.open(tmp_path).read()) == contents(arrays)


@pytest.mark.parametrize(("most", "gap"), [(8 << 20, 32 << 10), (256, 0), (64, 40), (1024, 100)])
def test_any_box_fills_any_target(tmp_path, monkeypatch, most, gap):
    monkeypatch.setattr(source, "_MOST", most)
    monkeypatch.setattr(source, "_LOCAL_GAP", gap)
    rng = np.random.default_rng(1)
    shapes = [(), (0, 3), (300,), (17, 33), (5, 1, 9), (4, 6, 5, 7)]
    arrays = {str(shape): rng.standard_normal(shape, np.float32) for shape in shapes}
    save_file(arrays, tmp_path / "model.safetensors")
    opened = open_source(tmp_path, Options())
    for array in opened.leaves:
        for _ in range(40):
            box = tuple(tuple(sorted(rng.integers(0, n + 1, 2).tolist())) for n in array.shape)
            expected = arrays[array.name][(*(slice(*span) for span in box), ...)]
            out = np.empty(expected.shape, np.float32, order=rng.choice(["C", "F"]))
            opened.read([Request(array, box, out)], Meter())
            np.testing.assert_array_equal(out, expected)


def test_only_what_is_asked_for_is_read(tmp_path):
    wide = np.arange(64 << 15, dtype=np.float32).reshape(64, -1)
    save_file({"wide": wide}, tmp_path / "model.safetensors")
    checkpoint = weft.open(tmp_path)
    for index in (np.s_[3:5], np.s_[:, 100:1124]):
        np.testing.assert_array_equal(checkpoint["wide"][index], wide[index])
        assert checkpoint.stats.read_bytes == wide[index].nbytes


def cut(path, count):
    os.truncate(path, path.stat().st_size - count)


FAULTY_SETS = {
    f"{SECOND} is missing": lambda f: (f / SECOND).unlink(),
    f"{SECOND}: layers.0.weight.scale: the file is cut short": lambda f: cut(f / SECOND, 1),
    f"{SECOND}: cut short, inside its header": lambda f: os.truncate(f / SECOND, 20),
    f"{SECOND}: not a safetensors file": lambda f: (f / SECOND).write_bytes(b""),
    f"{FIRST}: a Git LFS pointer": lambda f: (f / FIRST).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    ),
    f"step: is in {FIRST}, and the index doesn't list it": lambda f: edit_index(
        f, lambda listed: listed.pop("step")
    ),
    f"ghost: is listed in {FIRST}, which doesn't hold it": lambda f: edit_index(
        f, lambda listed: listed.update(ghost=FIRST)
    ),
    f"step: is listed in {SECOND}, which doesn't hold it": lambda f: edit_index(
        f, lambda listed: listed.update(step=SECOND)
    ),
    f"step: is in both {FIRST} and {SECOND}": lambda f: save_file({"step": np.ones(1)}, f / SECOND),
    "step: the key is there twice": lambda f: (f / INDEX).write_text(
        (f / INDEX).read_text().replace('"step"', f'"step": "{SECOND}", "step"')
    ),
    "step: '../x' isn't a file in the index's directory": lambda f: edit_index(
        f, lambda listed: listed.update(step="../x")
    ),
    "step: '/x' isn't a file in the index's directory": lambda f: edit_index(
        f, lambda listed: listed.update(step="/x")
    ),
    f"{INDEX}: lists no arrays": lambda f: edit_index(f, dict.clear),
    f"{INDEX}: not valid JSON": lambda f: cut(f / INDEX, 3),
    f"{INDEX}: malformed .*weight_map": lambda f: (f / INDEX).write_text("{}"),
    f"{FIRST} is one of a set whose index is missing": lambda f: (f / INDEX).unlink(),
}


@pytest.mark.parametrize("message", FAULTY_SETS)
def test_a_faulty_set_is_refused_by_name_and_imports_nothing(tmp_path, message):
    write_set(tmp_path / "set")
    FAULTY_SETS[message](tmp_path / "set")
    with pytest.raises(weft.CorruptError, match=message):
        weft.open(tmp_path / "set")
    with pytest.raises(weft.CorruptError, match=message):
        weft.import_checkpoint(tmp_path / "set", tmp_path / "new/checkpoint")
    assert os.listdir(tmp_path) == ["set"]


def test_an_index_that_leaves_out_a_whole_file_is_refused(tmp_path):
    write_set(tmp_path)
    edit_index(tmp_path, lambda listed: [listed.pop("step"), listed.pop("embed.weight")])
    with pytest.raises(weft.CorruptError, match=f"{FIRST}: the index lists nothing in it"):
        weft.open(tmp_path)


BYTE = entry("U8", [1], 0, 1)
FAULTY_FILES = [
    (raw({"a": BYTE, "b": BYTE}, b"x"), weft.CorruptError, "b: its data overlaps"),
    (raw({"a": entry("U8", [1], 1, 2)}, b"xx"), weft.CorruptError, "a: its data follows a gap"),
    (raw({"a": entry("F32", [2], 0, 4)}, b"xxxx"), weft.CorruptError, r"a: float32\[2\] takes 8"),
    (raw({"a": entry("U8", [-1], 0, 1)}, b"x"), weft.CorruptError, "a: malformed"),
    (raw({"a": entry("U8", [True], 0, 1)}, b"x"), weft.CorruptError, "a: malformed"),
    (raw({"a": BYTE}, b"xx"), weft.CorruptError, "has bytes after its last array"),
    (raw({"\ud800": BYTE}, b"x"), weft.CorruptError, "not valid JSON"),
    (raw({"__metadata__": {"a": 1}}), weft.CorruptError, "malformed"),
    (raw(b'{"a": 1, "a": 1}'), weft.CorruptError, "a: the key is there twice"),
    (raw(b'{"a":' + b"[" * 100_000), weft.CorruptError, "not valid JSON"),
    (b"\xff" * 8 + b"{}", weft.CorruptError, "not a safetensors file"),
    (raw({"a": entry("F6_E2M3", [4], 0, 3)}, b"xxx"), weft.UnsupportedError, "a: the dtype 'F6"),
    (raw({"a": entry("U8", [0, 1 << 70], 0, 0)}), weft.LimitError, "a: its shape is over"),
]


@pytest.mark.parametrize(("content", "kind", "message"), FAULTY_FILES, ids=range(len(FAULTY_FILES)))
def test_a_faulty_header_is_refused(tmp_path, content, kind, message):
    (tmp_path / "x.safetensors").write_bytes(content)
    with pytest.raises(kind, match=f"x.safetensors: {message}"):
        weft.open(tmp_path / "x.safetensors")


def test_a_file_that_changes_after_opening_is_not_read(tmp_path):
    save_file({"w": np.zeros(4)}, tmp_path / "model.safetensors")
    checkpoint = weft.open(tmp_path)
    save_file({"w": np.ones(5)}, tmp_path / "model.safetensors")
    for use in (checkpoint.read, checkpoint.verify):
        with pytest.raises(weft.CorruptError, match="w: .* has changed since it was opened"):
            use()


def test_a_directory_with_several_candidates(tmp_path):
    for name in ("a.safetensors", "b.safetensors", "._model.safetensors"):
        save_file({"w": np.zeros(1)}, tmp_path / name)
    with pytest.raises(weft.UnsupportedError, match="holds a.safetensors and b.safetensors"):
        weft.open(tmp_path)
    arrays = write_set(tmp_path)
    assert set(weft.open(tmp_path)) == set(arrays)
    save_file({"w": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(weft.UnsupportedError, match=f"holds model.safetensors and {INDEX}"):
        weft.open(tmp_path)


def test_other_paths_are_not_found(tmp_path):
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock/_METADATA").write_text("{}")
    (tmp_path / "empty.safetensors").mkdir()
    for name in ("stock", "stock/_METADATA", "empty.safetensors", "none", "none.safetensors"):
        with pytest.raises(weft.NotFoundError, match=f"{name}: no checkpoint here"):
            weft.open(tmp_path / name)


def test_a_run_or_step_points_to_the_checkpoints_inside(tmp_path):
    for step in (9, 10):
        weft.save(tmp_path / f"{step}/default", {"w": np.zeros(1)})
    with pytest.raises(weft.NotFoundError, match="use .*/10/default or .*/9/default"):
        weft.open(tmp_path)
    with pytest.raises(weft.NotFoundError, match="use .*/9/default$"):
        weft.open(tmp_path / "9")


def test_identity_is_that_of_the_content(tmp_path):
    for name, value in (("a", 0.0), ("b", 0.0), ("c", 1.0)):
        save_file({"w": np.full(4, value)}, tmp_path / name)
    a, b, c = (open_source(tmp_path / name, Options()).identity for name in "abc")
    assert a == b != c


def test_a_set_in_a_bucket(tmp_path, bucket):
    arrays = write_set(tmp_path)
    folder = open_folder(bucket)
    for file in tmp_path.iterdir():
        folder.replace(file.name, file.read_bytes())
    for url in (bucket, f"{bucket}/{INDEX}"):
        assert contents(weft.open(url).read()) == contents(arrays)
    assert weft.open(f"{bucket}/{FIRST}")["step"][()] == 7
    whole = (tmp_path / FIRST).read_bytes()
    for content, message in ((whole[:-1], "cut short"), (whole + b"x", "has bytes after")):
        folder.replace(FIRST, content)
        with pytest.raises(weft.CorruptError, match=message):
            weft.open(bucket)


def test_jax_restores_a_set_onto_a_mesh(tmp_path):
    import jax

    arrays = write_set(tmp_path)
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, -1), ("x", "y"))
    sharding = jax.NamedSharding(mesh, jax.P("x", "y"))
    target = {"embed": {"weight": jax.ShapeDtypeStruct((16, 8), np.float32, sharding=sharding)}}
    save_file({"embed.weight": arrays["embed.weight"]}, tmp_path / "embed.safetensors")
    restored = weft.WeftCheckpointer().restore(tmp_path / "embed.safetensors", target)
    assert restored["embed"]["weight"].sharding == sharding
    np.testing.assert_array_equal(restored["embed"]["weight"], arrays["embed.weight"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_loads_a_set(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    from weft_orbax.dcp import WeftStorageReader

    arrays = write_set(tmp_path)
    state = {"embed": {"weight": torch.zeros(16, 8)}, "layers.0.weight": torch.zeros(8, 8).half()}
    dcp.load(state, storage_reader=WeftStorageReader(tmp_path))
    np.testing.assert_array_equal(state["embed"]["weight"], arrays["embed.weight"])
    np.testing.assert_array_equal(state["layers.0.weight"], arrays["layers.0.weight"])
