import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore
import torch
import torch.distributed.checkpoint as dcp

import weft_orbax as weft
from tests.safetensors.files import torch_contents

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def sharded(x, *spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, -1), ("x", "y"))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.fixture
def state():
    rng = np.random.default_rng(0)
    params = {
        "embed": sharded(rng.standard_normal((1200, 2400), np.float32), "x", "y"),
        "layers": [sharded(jnp.arange(-8, 8, dtype=jnp.bfloat16), ("x", "y")), jnp.zeros(3)],
    }
    return {
        "params": params,
        "opt": optax.adam(0.1).init(params["layers"]),
        "small": {
            "f8": jnp.arange(4).astype("float8_e4m3fn"),
            "i4": jnp.arange(-2, 2).astype("int4"),
        },
        "a/b": np.arange(3),
        "key": jax.random.split(jax.random.key(1)),
        "step": 7,
        "rate": 0.5,
        "none": None,
        "empty": {},
    }


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert type(a) is type(b)
        if isinstance(b, jax.Array):
            assert (a.dtype, a.sharding) == (b.dtype, b.sharding)
            if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


@pytest.mark.parametrize("layout", [{}, {"use_zarr3": True}, {"use_ocdbt": False}])
def test_a_stock_orbax_checkpoint_imports(tmp_path, state, layout):
    state["name"] = "run"
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout))
    checkpointer.save(tmp_path / "stock", state, custom_metadata={"note": [1]})
    weft.import_checkpoint(tmp_path / "stock", tmp_path / "ours")
    assert_same(weft.WeftCheckpointer().restore(tmp_path / "ours", state), state)
    assert weft.open(tmp_path / "ours").metadata == {"note": [1]}
    unaided = weft.WeftCheckpointer().restore(tmp_path / "ours")
    assert unaided["params"]["embed"].sharding == state["params"]["embed"].sharding


def test_stock_orbax_restores_an_export(tmp_path, state):
    with weft.WeftCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "ours", state, custom_metadata={"note": [1]})
    weft.export_checkpoint(tmp_path / "ours", tmp_path / "stock", format="orbax")
    stock = ocp.StandardCheckpointer()
    assert_same(stock.restore(tmp_path / "stock", state), state)
    assert stock.metadata(tmp_path / "stock").custom_metadata == {"note": [1]}
    unaided = ocp.PyTreeCheckpointer().restore(tmp_path / "stock")
    np.testing.assert_array_equal(unaided["params"]["embed"], state["params"]["embed"])
    assert (unaided["step"], unaided["none"], unaided["empty"]) == (7, None, {})


def test_a_stock_manager_finds_an_export_as_a_step(tmp_path):
    tree = {"w": np.arange(4.0), "groups": {"betas": (0.9, 0.99), "name": "all"}}
    weft.save(tmp_path / "ours", tree)
    weft.export_checkpoint(
        tmp_path / "ours", tmp_path / "run/5/default", format="orbax", dtype="float32"
    )
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        restored = manager.restore(manager.latest_step(), args=ocp.args.PyTreeRestore())
    np.testing.assert_array_equal(restored["w"], np.arange(4, dtype=np.float32), strict=True)
    assert restored["groups"] == {"betas": [0.9, 0.99], "name": "all"}


def test_a_stock_run_points_to_its_items(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(3, args=ocp.args.StandardSave({"w": np.ones(2)}))
    with pytest.raises(weft.NotFoundError, match="use .*/run/3/default$"):
        weft.import_checkpoint(tmp_path / "run", tmp_path / "ours")


def lose_a_chunk(path):
    del tensorstore.KvStore.open(f"file://{path}/|ocdbt:").result()["params.embed/1.2"]


def lose_the_data(path):
    for file in path.glob("ocdbt.process_0/d/*"):
        file.unlink()


def use_a_custom_type(path):
    document = json.loads((path / "_METADATA").read_text())
    document["tree_metadata"]["('step',)"]["value_metadata"]["value_type"] = "Counter"
    (path / "_METADATA").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("damage", "kind", "message"),
    [
        (lose_a_chunk, weft.CorruptError, "stock: params.embed: .*missing"),
        (lose_the_data, weft.CorruptError, "stock: "),
        (lambda path: (path / "_METADATA").write_text("{"), weft.CorruptError, "_METADATA: "),
        (use_a_custom_type, weft.UnsupportedError, "step: saved as 'Counter'"),
    ],
)
def test_a_faulty_stock_orbax_checkpoint_imports_nothing(tmp_path, state, damage, kind, message):
    ocp.PyTreeCheckpointer().save(tmp_path / "stock", state)
    damage(tmp_path / "stock")
    with pytest.raises(kind, match=message):
        weft.import_checkpoint(tmp_path / "stock", tmp_path / "ours")
    assert os.listdir(tmp_path) == ["stock"]


def test_a_stock_dcp_checkpoint_imports(tmp_path):
    from weft_orbax.dcp import WeftStorageReader

    torch.manual_seed(0)
    model = {"w": torch.randn(1500, 2500), "b": torch.randn(7).bfloat16(), "n": torch.tensor(3)}
    dcp.save({"model": model, "step": 9}, checkpoint_id=tmp_path / "stock")
    weft.import_checkpoint(tmp_path / "stock", tmp_path / "ours")
    state = {"model": {name: torch.zeros_like(x) for name, x in model.items()}, "step": 0}
    dcp.load(state, storage_reader=WeftStorageReader(tmp_path / "ours"))
    assert torch_contents(state["model"]) == torch_contents(model)
    assert state["step"] == 9

    os.truncate(next((tmp_path / "stock").glob("*.distcp")), 1000)
    with pytest.raises(weft.CorruptError, match="missing or cut"):
        weft.import_checkpoint(tmp_path / "stock", tmp_path / "again")
    assert sorted(os.listdir(tmp_path)) == ["ours", "stock"]
