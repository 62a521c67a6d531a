import json

import pytest
from numpy.testing import assert_equal

import weft_orbax as weft
from weft_orbax.cli import main
from weft_orbax.storage import open_folder


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == status, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run


def test_looking_after_a_store(bucket, state, objects, cli, tmp_path):
    steps = [f"{bucket}/run/{step}" for step in (9, 10)]
    for step in steps:
        weft.save(step, state, store_root=bucket)
    assert [row["path"] for row in cli("ls", bucket, "--json")["checkpoints"]] == steps
    assert "1536" in cli("show", steps[0])
    packed = sum(objects(bucket, ".pack").values())
    assert packed <= cli("du", bucket, "--json")["stored_bytes"] < 1.01 * packed
    cli("diff", *steps)
    cli("cp", steps[0], tmp_path / "copy")
    cli("rm", steps[0])
    assert cli("gc", bucket, "--grace", 0, "--json")["packs"] == 0
    cli("verify", steps[1])
    cli("rm", steps[1])
    assert not objects(bucket, ".pack")
    assert_equal(weft.open(tmp_path / "copy").read(), state)


def test_verify_names_a_missing_pack(bucket, state, objects, cli):
    weft.save(bucket, state)
    open_folder(bucket).delete(min(objects(bucket, ".pack")).rpartition("/")[2])
    assert "is missing" in " ".join(cli("verify", bucket, status=1).split())


@pytest.mark.parametrize("name", ["exported", "model.safetensors"])
def test_safetensors_in_a_bucket(bucket, state, cli, name):
    weft.save(f"{bucket}/saved", state)
    cli("export", f"{bucket}/saved", f"{bucket}/{name}")
    cli("import", f"{bucket}/{name}", f"{bucket}/imported")
    assert_equal(weft.open(f"{bucket}/{name}").read(), state)
    assert_equal(weft.open(f"{bucket}/imported").read(), state)


def test_stock_orbax_format_in_a_bucket(bucket, state, cli):
    weft.save(f"{bucket}/saved", state)
    cli("export", f"{bucket}/saved", f"{bucket}/stock", "--format", "orbax")
    cli("import", f"{bucket}/stock", f"{bucket}/imported")
    assert_equal(weft.open(f"{bucket}/imported").read(), state)
