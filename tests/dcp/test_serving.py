import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import weft_orbax as weft
from tests.dcp.support import assert_same, randn, save, single_process
from weft_orbax.dcp import WeftStorageReader, iter_tensors, load_module

pytestmark = single_process


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 4), nn.BatchNorm1d(4), nn.Linear(4, 11, bias=False))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad = False
    return model.eval()


@pytest.mark.parametrize("kind", ["ours", "safetensors"])
def test_a_meta_model_loads_and_stays_tied(tmp_path, kind):
    original = tied_model()
    if kind == "ours":
        save({"model": original}, tmp_path)
    else:
        state = {f"model.{k}": v for k, v in original.state_dict().items() if k != "2.weight"}
        save_file(state, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = tied_model()
    with pytest.raises(weft.MismatchError, match="1.bias: not in the checkpoint"):
        load_module(model, WeftStorageReader(tmp_path))
    load_module(model, WeftStorageReader(tmp_path), prefix="model.")
    assert model[2].weight is model[0].weight
    assert [p.requires_grad for p in model.parameters()] == [True, True, False]
    assert_same(model(torch.arange(11)), original(torch.arange(11)))


def test_tensors_are_read_as_the_iterator_advances(tmp_path):
    state = {"a": randn(2500, 2000), "step": 1, "b": {"c": randn(2500, 2000, seed=1).bfloat16()}}
    save(state, tmp_path)
    done = [0]
    found = iter_tensors(tmp_path, memory_limit=32 << 20, progress=lambda n, _: done.append(n))
    assert done[-1] == 0
    first = next(found)
    assert done[-1] == state["a"].nbytes
    assert_same(dict([first, *found]), {"a": state["a"], "b.c": state["b"]["c"]})


def test_iterating_through_a_mapping(tmp_path):
    weft.save(tmp_path, {"kernel": randn(2, 3).numpy(), "odd": np.ones(1, ml_dtypes.float8_e3m4)})
    rules = [weft.Rule("kernel", "weight", "a b -> b a"), weft.Rule("odd", None)]
    assert_same(dict(iter_tensors(tmp_path, weft.Mapping(rules))), {"weight": randn(2, 3).t()})
    with pytest.raises(weft.UnsupportedError, match="odd: torch has no dtype float8_e3m4"):
        list(iter_tensors(tmp_path))
    with pytest.raises(weft.NotFoundError):
        iter_tensors(tmp_path / "nowhere")
