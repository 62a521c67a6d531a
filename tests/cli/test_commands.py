import json
import os
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import weft_orbax as weft
from tests.safetensors.files import SECOND, contents, write_set
from weft_orbax.storage.local import LocalFile


def test_ls_lists_steps_in_order_and_flags_a_broken_root(cli, run):
    rows = cli("ls", "run", "--json").json["checkpoints"]
    assert [(row["path"], row["arrays"], row["logical_bytes"]) for row in rows] == [
        (f"{run}/{step}/{item}", 1, size)
        for step in (9, 10, 11)
        for item, size in (("model", 512), ("opt", 32))
    ]
    (run / "10/opt/weft.root").write_bytes(b"junk")
    result = cli("ls", "run")
    assert result.code == 1
    assert result.lines[1].startswith("9/model 1 512 B 2")
    assert "damaged" in result.lines[4]


def test_du_counts_the_bytes_on_disk(cli, run):
    files = [f for f in run.rglob("*") if f.suffix in (".pack", ".part", ".root")]
    assert cli("du", "run", "--json").json["stored_bytes"] == sum(f.stat().st_size for f in files)
    assert cli("du", "run").lines[-1].startswith("together 1.6 kB")


def test_verify_names_damage_and_the_newest_whole_step(cli, run, damage):
    assert cli("verify", "run")[0] == 0
    damage(run / "11/opt")
    result = cli("verify", "run")
    assert result.code == 1
    assert result.lines[5] == "damaged 11/opt"
    assert result.lines[6].startswith("mu: the tile at byte")
    assert result.lines[-2:] == ["5 of 6 checkpoints whole", f"Newest whole step: {run}/10"]
    assert cli("verify", "run", "--structure").code == 0

    (run / "10/model/weft.root").unlink()
    next((run / "11/model").glob("*.pack")).unlink()
    document = cli("verify", "run", "--structure", "--json").json
    faults = {c["path"]: c["error"] or [*c["damaged"]] for c in document["checkpoints"]}
    assert faults[f"{run}/10/model"] == "weft.root is missing"
    assert faults[f"{run}/11/model"] == ["w"]
    assert (document["ok"], document["newest_whole"]) == (False, {f"{run}/*": f"{run}/9"})


def test_verify_covers_each_run_of_a_store_and_spares_unfinished_saves(cli, tmp_path):
    for name in ("a/step2", "a/step10", "b/step1", "b/step2"):
        weft.save(f"team/{name}", {"w": np.ones(3)}, store_root="team")
    os.unlink("team/b/step2/weft.root")
    result = cli("verify", "team")
    assert result.code == 0
    assert "unfinished b/step2" in result.lines
    assert result.lines[-2:] == [
        f"Newest whole step: {tmp_path}/team/{name}" for name in ("a/step10", "b/step1")
    ]
    assert cli("verify", "team/b/step2").code == 1


def test_verify_takes_safetensors(cli, tmp_path):
    write_set(tmp_path / "set")
    result = cli("verify", "set")
    assert result[:2] == (0, "whole       set\n")
    assert "no checksums" in result.err
    os.unlink(f"set/{SECOND}")
    result = cli("verify", "set")
    assert result.code == 1
    assert f"{SECOND} is missing" in result.out


def test_cp_copies_only_what_is_whole(cli, run, damage):
    assert cli("cp", "run/9", "backup/9").code == 0
    assert cli("diff", "run/9", "backup/9").code == 0
    assert cli("cp", "run/10", "backup/9").code == 2
    damage(run / "10/model")
    result = cli("cp", "run/10", "backup/10")
    assert result.code == 1
    assert "w: the tile" in result.err
    assert os.listdir("backup") == ["9"]


def test_rm_removes_only_checkpoints(cli, run):
    (run / "notes").mkdir()
    (run / "notes/todo.txt").write_text("keep")
    for path in ("run", "run/notes", "run/notes/todo.txt"):
        assert cli("rm", path).code == 2
    assert cli("rm", "run/9", "run/10").lines == ["Removed run/9", "Removed run/10"]
    assert sorted(os.listdir(run)) == ["11", "notes"]
    assert (run / "notes/todo.txt").read_text() == "keep"


def test_gc_frees_the_packs_of_deleted_checkpoints(cli, tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        weft.save(f"team/{name}", {"w": rng.standard_normal(1000)}, store_root="team")
    size = next(tmp_path.glob("team/a/*.pack")).stat().st_size
    shutil.rmtree("team/a")
    assert "unused packs" in cli("du", "team").out
    assert cli("gc", "team", "--dry-run", "--grace", 0, "--json").json["freed_bytes"] == size
    assert cli("gc", "team", "--grace", 0).lines[0].endswith("in 1 pack")
    assert cli("gc", "team").lines[0] == "Freed 0 B in 0 packs"
    assert cli("verify", "team").code == 0


def test_import_and_export(cli, tmp_path):
    arrays = write_set(tmp_path / "set")
    assert cli("import", "set", "team/c", "--allow-dtype", "bf16,fp32").code == 2
    assert cli("import", "set", "team/c", "--store-root", "team").code == 0
    assert cli("import", "set", "team/c").code == 2
    stats = cli("import", "set", "team/c", "--overwrite", "--json").json
    assert stats["raw_bytes"] == sum(x.nbytes for x in arrays.values())

    assert cli("export", "team/c", "out", "--max-file-size", "0.5KiB").code == 0
    assert len(os.listdir("out")) == 3
    assert cli("export", "team/c", "stock", "--format", "orbax").code == 0
    assert [cli("diff", "set", other).code for other in ("out", "stock")] == [0, 0]

    rules = [{"source": "weight", "target": "table", "axes": "a b -> b a"}]
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    flags = ["--select", "embed", "--mapping", "rules.json", "--dtype", "fp16"]
    result = cli("export", "team", "x.safetensors", *flags)
    assert result.code == 0
    assert "narrowing 'table' from float32 to float16" in result.err
    expected = {"table": arrays["embed.weight"].T.astype(np.float16)}
    assert contents(load_file("x.safetensors")) == contents(expected)


def test_every_command_works_on_a_bucket(cli, run, bucket):
    assert cli("cp", "run/9", f"{bucket}/run/9").code == 0
    assert cli("import", "run/10/opt", f"{bucket}/base", "--store-root", bucket).code == 0
    assert cli("ls", bucket).lines[1:] == ["base 1 32 B", "run/9/model 1 512 B", "run/9/opt 1 32 B"]
    assert cli("du", bucket, "--json").json["logical_bytes"] == 576
    assert "step 9" in cli("show", f"{bucket}/run").lines
    assert cli("verify", bucket).lines[-1] == f"Newest whole step: {bucket}/run/9"
    assert cli("diff", "run/9", f"{bucket}/run/9").code == 0
    assert cli("rm", f"{bucket}/run/9", f"{bucket}/base").code == 0
    assert cli("gc", bucket).code == 0
    assert cli("ls", bucket, "--json").json["checkpoints"] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *((f"{name} none", "none: no") for name in ("ls", "du", "show", "verify", "rm", "gc")),
        *((f"{name} none x", "none: no") for name in ("cp", "diff", "import", "export")),
        ("show file", "file: no checkpoint here"),
        ("show .", "aren't the steps of one run"),
        ("show a wx", "no leaf or subtree is named wx; try w"),
        ("show ftp://host/x", "only local paths"),
        ("import a file", "file"),
        ("export a file/x", "file"),
        ("export a x --mapping file", "not a JSON list of rules"),
        ("export a x --mapping none", "No such file"),
        ("export a x --dtype float17", "dtype must name a float type"),
        ("export a x --max-file-size big", "isn't a size"),
        ("export a x --format onnx", "onnx"),
        ("show", "Missing argument"),
        ("frobnicate", "No such command"),
    ],
)
def test_misuse_exits_with_2_and_leaves_nothing(cli, tmp_path, command, message):
    for name in "ab":
        weft.save(name, {"w": np.ones(1)})
    (tmp_path / "file").write_text("text")
    result = cli(*command.split())
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert sorted(os.listdir()) == ["a", "b", "file"]


def test_a_terminated_export_leaves_nothing(cli, monkeypatch):
    weft.save("a", {"w": np.ones(1)})
    monkeypatch.setattr(LocalFile, "finish", lambda _: signal.raise_signal(signal.SIGTERM))
    assert cli("export", "a", "new/out").code == 128 + signal.SIGTERM
    assert os.listdir() == ["a"]


def test_progress_goes_to_a_terminal_and_leaves_json_clean(cli, monkeypatch):
    weft.save("a", {"w": np.ones(1)})
    assert cli("verify", "a").err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = cli("verify", "a", "--json")
    assert "Verifying a" in result.err
    assert result.json["ok"] is True
