import numpy as np
import pytest

import weft_orbax as weft
from tests.fixtures.arrays import assert_same, random_bits
from weft_orbax.core import geometry, placement
from weft_orbax.core.commit import Destination, commit
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import Options
from weft_orbax.core.plan import make_plan
from weft_orbax.core.stats import Meter
from weft_orbax.core.tree import Key
from weft_orbax.core.write import Shard, Writer

BRICKS = [((0, 2), (0, 3)), ((0, 2), (3, 8)), ((2, 5), (0, 6)), ((2, 5), (6, 8))]


def save_bricks(path, values, ranks_that_write):
    to = Destination(path, Options())
    held = placement.place((5, 8), zip(BRICKS, range(4)), "x")
    plan = make_plan([(ArrayInfo((Key("dict", "x"),), "int32", (5, 8)), held)], 4, to.options, "")
    receipts = []
    for rank, box in enumerate(BRICKS):
        with Writer(to, plan, rank, Meter()) as writer:
            if rank in ranks_that_write:
                writer.write([Shard(0, box, values[tuple(slice(*span) for span in box)])])
            receipts.append(writer.finish())
    commit(to, plan, receipts, Meter())


def test_shards_need_not_form_a_grid(tmp_path):
    values = random_bits((5, 8), "int32")
    save_bricks(tmp_path, values, range(4))
    assert_same(weft.open(tmp_path)["x"], values)


def test_a_process_that_skips_its_shard_prevents_the_commit(tmp_path):
    with pytest.raises(weft.AbortedError, match="process 3 wrote 0 of its 1 tiles"):
        save_bricks(tmp_path, random_bits((5, 8), "int32"), range(3))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (BRICKS[1:], "leave a hole"),
        ([*BRICKS, ((1, 3), (1, 2))], "overlap"),
        ([((0, 6), (0, 8))], "lies outside"),
    ],
)
def test_shards_must_cover_the_array_exactly(boxes, message):
    with pytest.raises(weft.MismatchError, match=f"x: .*{message}"):
        placement.place((5, 8), [(box, 0) for box in boxes], "x")


def test_replicas_are_balanced_by_bytes():
    sizes = np.random.default_rng(0).integers(1, 1000, 200).tolist()
    replicated = [placement.place((n,), [(((0, n),), r) for r in range(4)], "") for n in sizes]
    owners = placement.balance([(held, 4) for held in replicated], 4)
    loads = np.bincount(np.concatenate(owners), sizes)
    assert loads.max() < 1.01 * loads.mean()


def test_thin_shards_get_wider_cells():
    columns = tuple(range(0, 1025, 16))
    cell = geometry.choose_cell(((0, 65536), columns), 4)
    assert min(cell[0], 65536) * 16 * 4 >= 256 << 10
