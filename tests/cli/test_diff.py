import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import weft_orbax as weft


def test_each_kind_of_difference(cli):
    x = np.arange(6, dtype=np.float32)
    weft.save("a", {"same": x, "gone": x, "moved": x, "grown": x, "step": 1, "none": None})
    weft.save("b", {"same": x, "new": x, "moved": x * 1.5, "grown": np.tile(x, 2), "step": 2})
    result = cli("diff", "a", "b")
    assert result.code == 1
    assert result.lines == [
        "removed gone float32[6]",
        "changed moved float32[6] 5 of 6 differ, by up to 2.5",
        "changed grown float32[6] -> float32[12]",
        "changed step 1 -> 2",
        "added new float32[6]",
        "1 added, 1 removed, 3 changed (24 B matched by tile id, unread)",
    ]
    assert cli("diff", "a", "a").code == 0


def test_only_tiles_that_differ_are_read(cli):
    old = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    new = old.copy()
    new[1500, 7] += 0.25
    weft.save("a", {"w": old})
    weft.save("b", {"w": new})
    document = cli("diff", "a", "b", "--json").json
    (difference,) = document["differences"]
    assert (difference["elements"], difference["largest"]) == (1, np.abs(new - old).max())
    assert document["skipped_bytes"] == old.nbytes * 3 // 4


def test_meshes_trees_and_formats_do_not_count(cli, sharded, tmp_path):
    x = np.random.default_rng(0).standard_normal((64, 48), np.float32)
    with weft.WeftCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "a", {"m": [sharded(x, "x", "y")]})
        checkpointer.save(tmp_path / "b", {"m": (sharded(x, "y"),)})
    save_file({"m.0": x}, "c.safetensors")
    for other in ("b", "c.safetensors"):
        assert cli("diff", "a", other)[:2] == (0, "No differences\n")


@pytest.mark.parametrize(
    ("old", "new", "elements", "largest"),
    [
        (np.float32([np.nan, 0.0]), np.float32([np.nan, -0.0]), 1, 0),
        (np.float32([1, 2]), np.float32([np.nan, 9]), 2, "nan"),
        (np.int64([1 << 62]), np.int64([(1 << 62) + 1]), 1, 1),
        (np.int8([-128, 0]), np.int8([127, 0]), 1, 255),
        (np.bool_([True]), np.bool_([False]), 1, 1),
        (np.complex128([3, 1]), np.complex128([4j, 1]), 1, 5),
        (np.float32([1, 257, np.nan]), np.array([1, 256, np.nan], ml_dtypes.bfloat16), 1, 1),
        (np.int32([0, 0]), np.float32([0, 0]), 0, 0),
        (np.int32([1]), np.int32([1]).view(np.float32), 1, 1),
    ],
)
def test_the_size_of_a_difference(cli, old, new, elements, largest):
    weft.save("a", {"w": old})
    weft.save("b", {"w": new})
    (difference,) = cli("diff", "a", "b", "--json").json["differences"]
    assert (difference["elements"], difference["largest"]) == (elements, largest)


def test_steps_are_compared_item_by_item(cli, run):
    rows = cli("diff", "run/9", "run", "--json").json["differences"]
    assert [(row["name"], row["largest"]) for row in rows] == [("model/w", 2), ("opt/step", None)]
    result = cli("diff", "run/9", "run/10/opt")
    assert result.code == 2
    assert "different items" in result.err
