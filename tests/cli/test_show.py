import os
import subprocess
import sys

import numpy as np
import pytest

import weft_orbax as weft


def test_the_tree_folds_like_layers(cli):
    layers = [{"w": np.ones((2, 3), np.float32), "b": np.ones(3, np.int8)} for _ in range(12)]
    layers[2]["w"] = np.ones((500, 500), np.float32)
    weft.save("c", {"model": {"layers": layers}, "step": 3}, metadata={"a": 1}, fingerprint="v1")
    assert cli("show", "c").lines[1:] == [
        "24 arrays, 250,102 elements, 1.0 MB",
        "fingerprint: v1",
        "metadata: {'a': 1}",
        "",
        "model.layers",
        "├─ {0..1}",
        "│ ├─ b int8[3] 3 B",
        "│ └─ w float32[2, 3] 24 B",
        "├─ 2",
        "│ ├─ b int8[3] 3 B",
        "│ └─ w float32[500, 500] 1.0 MB",
        "└─ {3..11}",
        "├─ b int8[3] 3 B",
        "└─ w float32[2, 3] 24 B",
        "step 3",
    ]
    assert cli("show", "c", "model.layers.1").lines[1] == "2 arrays, 9 elements, 27 B"


def test_a_run_shows_each_item_of_its_newest_step(cli, run):
    result = cli("show", "run")
    assert f"newest step, {run}/11" in result.err
    assert {f"{run}/11/model", "w float32[8, 16] 512 B [x=2, y=4]", "step 11"} <= {*result.lines}
    paths = [item["path"] for item in cli("show", "run/9", "--json").json["checkpoints"]]
    assert paths == [f"{run}/9/model", f"{run}/9/opt"]


def test_an_array_of_a_step_is_found_in_whichever_item_has_it(cli, run):
    lines = cli("show", "run/9", "w").lines
    assert "│ │ 0:4 │ 4:8 │ 8:12 │ 12:16 │" in lines
    assert "│ 4:8 │ device 4 │ device 5 │ device 6 │ device 7 │" in lines


@pytest.mark.parametrize("spec", [(), ("y",), (None, ("y", "x")), ("y", None, "x")])
def test_shards_are_shown_on_the_devices_that_held_them(cli, sharded, tmp_path, spec):
    x = sharded(np.zeros((8, 16, 2), np.float32), *spec)
    with weft.WeftCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", {"x": x})
    (leaf,) = cli("show", "c", "x", "--json").json["checkpoints"][0]["leaves"]
    assert {device: shard["box"] for shard in leaf["shards"] for device in shard["devices"]} == {
        shard.device.id: [list(s.indices(n)[:2]) for s, n in zip(shard.index, x.shape)]
        for shard in x.addressable_shards
    }
    assert "device 0" in cli("show", "c", "x").out


@pytest.mark.parametrize("shape", [(), (0, 2), (5,)])
def test_arrays_of_odd_shapes_are_shown(cli, shape):
    weft.save("c", {"x": np.zeros(shape, np.int8)})
    result = cli("show", "c", "x")
    assert result.code == 0
    assert f"int8{list(shape)}" in result.out


def test_stored_text_is_neither_markup_nor_terminal_codes(cli, monkeypatch, damage, tmp_path):
    name = "[bold]:smile:[/x]\x1b]0;title\x07\x9b\n"
    weft.save(f"runs/{name}".replace("[/", "["), {"w": np.ones(1)})
    weft.save("a", {name: np.ones(2), "v": name}, metadata={name: name}, fingerprint=name)
    weft.save("b", {"w": np.ones(2)})
    damage(tmp_path / "a")
    monkeypatch.setenv("FORCE_COLOR", "1")
    for command in ("show a", "show a w", "diff a b", "verify a", "ls runs", "du runs", "cp a c"):
        for flags in ([], ["--json"]):
            result = cli(*command.split(), *flags)
            text = result.out + result.err
            assert "[bold]:smile:" in text
            assert not any(code in text for code in ("\x1b]", "\x07", "\x9b"))


def test_json_is_strict_whatever_was_saved(cli):
    weft.save("c", {"nan": float("nan"), "blob": b"x", "huge": 10**5000, "flag": True})
    leaves = cli("show", "c", "--json").json["checkpoints"][0]["leaves"]
    assert [leaf["value"] for leaf in leaves] == ["nan", "b'x'", "<int>", True]


def test_show_imports_no_framework_and_copes_with_an_ascii_terminal(run):
    weft.save(run / "c", {"é": {"a": np.ones(1), "b": np.ones(2)}})
    for path, expected in ((run / "9", "float32[8, 16]"), (run / "c", "\\xe9\n|- a")):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "weft_orbax", "show", path],
            env=os.environ | {"PYTHONIOENCODING": "ascii"},
            capture_output=True,
            text=True,
            check=True,
        )
        assert expected in done.stdout
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "numpy" in imported
        assert not imported & {"jax", "orbax", "torch", "tensorstore", "ml_dtypes"}
