import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

import weft_orbax as weft
from tests.dcp.support import (
    Payload,
    assert_same,
    fails,
    load,
    randn,
    save,
    single_process,
    zeros_like,
)
from weft_orbax.core.options import Options
from weft_orbax.core.stats import Meter
from weft_orbax.core.values import Pickled
from weft_orbax.dcp.stock import StockSource

pytestmark = single_process


def edit_metadata(path, edit):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    edit(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("extensions", [None, [ZStandard()]])
def test_stock_steps_load(tmp_path, extensions):
    arrays = {"m": {"w": randn(30, 20).bfloat16(), "n": torch.tensor(2)}, "l": [torch.zeros(0, 2)]}
    values = {"step": 5, "rng": (random.Random(0).getstate(), np.random.RandomState(0).get_state())}
    dcp.save(arrays | values, storage_writer=dcp.FileSystemWriter(tmp_path, _extensions=extensions))
    assert_same(load(zeros_like(arrays), tmp_path), arrays)
    np.testing.assert_equal(load(dict.fromkeys(values), tmp_path), values)

    checkpoint = weft.Checkpoint(StockSource(tmp_path, Options()), Options())
    checkpoint.verify()
    assert checkpoint.tree().keys() == {"m", "l", "step", "rng"}
    part = checkpoint["m.w"][3:9, 5:].astype(np.float32)
    np.testing.assert_array_equal(part, arrays["m"]["w"][3:9, 5:].float())


def test_opening_runs_no_code(tmp_path):
    path, ran = tmp_path / "a", tmp_path / "ran"
    objects = {"hook": Payload(ran), "cells": np.array([None]), "pair": (randn(1),)}
    dcp.save({"w": randn(3)} | objects, checkpoint_id=path)
    leaves = StockSource(path, Options(), allow_pickle=True).leaves
    assert {leaf.name for leaf in leaves[1:] if isinstance(leaf.value, Pickled)} == objects.keys()
    with fails(weft.UnsupportedError, "hook: a pickled object"):
        load({"hook": None}, path)

    edit_metadata(path, lambda metadata: setattr(metadata, "version", Payload(ran)))
    with fails(weft.UnsupportedError, r"\.metadata: the pickle names posix.mkdir"):
        load({"w": torch.zeros(3)}, path)
    found = load({"w": torch.zeros(3), "pair": None}, path, allow_pickle=True)
    assert_same(found, {"w": randn(3), "pair": (randn(1),)})
    assert not ran.exists()


def widen(metadata):
    metadata.state_dict_metadata["w"].size = torch.Size([4000])


def point_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../other"


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: edit_metadata(path, widen), "w: the shards leave a hole"),
        (lambda path: edit_metadata(path, point_outside), "malformed.*relative_path"),
        (lambda path: (path / ".metadata").write_bytes(b"\x80\x04cut"), r"\.metadata: malformed"),
        (lambda path: (path / "__0_0.distcp").write_bytes(b"cut"), "w: __0_0.distcp is missing"),
        (lambda path: flip(path / "__0_0.distcp"), "w: a chunk is damaged"),
    ],
)
def test_damage_is_reported(tmp_path, damage, cause):
    dcp.save({"w": randn(2000)}, checkpoint_id=tmp_path)
    damage(tmp_path)
    with pytest.raises(weft.CorruptError, match=cause):
        weft.Checkpoint(StockSource(tmp_path, Options()), Options()).read()
    if "malformed" not in cause:
        assert [leaf.name for leaf in StockSource(tmp_path, Options()).verify(Meter())] == ["w"]


def test_saving_over_the_other_format(tmp_path):
    with pytest.raises(weft.NotFoundError, match="from stock DCP"):
        StockSource(tmp_path, Options())
    dcp.save({"w": randn(3)}, checkpoint_id=tmp_path)
    with fails(weft.ExistsError, "a stock DCP checkpoint is here already"):
        save({"w": randn(3, seed=1)}, tmp_path, overwrite=False)
    save({"w": randn(3, seed=1)}, tmp_path)
    assert_same(load({"w": torch.zeros(3)}, tmp_path)["w"], randn(3, seed=1))

    with pytest.warns(UserWarning, match="existing checkpoint"):
        dcp.save({"w": randn(3, seed=2)}, checkpoint_id=tmp_path)
    with fails(weft.MismatchError, "holds both our checkpoint and stock DCP's"):
        load({"w": torch.zeros(3)}, tmp_path)
    with pytest.raises(weft.MismatchError, match="holds both our checkpoint and stock DCP's"):
        weft.open(tmp_path)
