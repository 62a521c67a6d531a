"""What comes back for each kind of leaf, target and argument."""

import collections
import dataclasses
import enum
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.experimental.layout import Format, Layout

import weft_orbax as weft
from tests.fixtures.arrays import abstract, assert_same, assert_shards, put, random_bits, sharding
from tests.format.editing import edited

X = np.arange(64, dtype=np.float32).reshape(8, 8)
Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    weight: object
    rest: object


def test_a_zero_size_array(saved):
    assert_same(saved({"a": jnp.zeros((0, 8))})()["a"], np.zeros((0, 8), np.float32))


def test_names_that_collide_when_joined(saved):
    state = {"a.b": jnp.ones(2), "a": {"b": jnp.zeros(2)}, "x/y": jnp.full(2, 2.0)}
    restore = saved(state)
    for restored in (restore(), restore(state)):
        jax.tree.map(assert_same, restored, state)


def test_int_keys(saved):
    restored = saved({"layers": {0: X, 1: X + 1}})()
    assert list(restored["layers"]) == [0, 1]
    assert_same(restored["layers"][1], X + 1)


def test_host_leaves_keep_their_types(saved):
    state = {
        "numpy": [np.float16(1.5), np.asarray(7, np.int64), np.bool_(True)],
        "python": [3, 2**70, 0.1, True, 1j, "text", b"\xff"],
        "empty": [None, {}, [], ()],
    }
    restore = saved(state)
    assert repr(restore()) == repr(restore(state)) == repr(dict(sorted(state.items())))


def test_custom_nodes_take_the_targets_structure(saved):
    state = Node(jnp.asarray(X), Pair(X + 1, (None, 4)))
    restore = saved(state)
    restored = restore(state)
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    assert_same(restored.rest.left, X + 1)
    assert restore()["rest"]["right"] == [None, 4]


def test_optax_state_with_its_empty_nodes(saved):
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(1e-3))
    params = {"w": jnp.asarray(X)}
    _, state = optimizer.update(params, optimizer.init(params), params)
    restored = saved(state)(jax.eval_shape(optimizer.init, params))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    jax.tree.map(assert_same, restored, state)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(saved, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 8)
    state = {"one": keys[0], "many": jax.device_put(keys, sharding((8,), "a"))}
    restore = saved(state)
    target = {"one": keys[1], "many": abstract(keys, sharding((2,), "a"))}
    args = ocp.checkpoint_utils.construct_restore_args(state)
    for restored, where in [
        (restore(), state),
        (restore(target), target),
        (restore(state, args), state),
    ]:
        assert restored["many"].sharding.is_equivalent_to(where["many"].sharding, 1)
        for name, key in restored.items():
            assert key.dtype == keys.dtype
            assert_same(jax.random.key_data(key), jax.random.key_data(state[name]))
    with pytest.raises(weft.MismatchError, match="one: saved as key<.*target is key<urbg>"):
        restore({**state, "one": jax.random.key(0, impl="unsafe_rbg")})


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int32([1, 16777217]), "float32"),
        (np.int32([-1]), "uint32"),
        (np.float32([0.5]), "int32"),
        (np.float32([np.nan]), "int32"),
        (np.int64([2**40]), "int32"),
        (np.int32([2]), "bool"),
        (np.complex64([1j]), "float32"),
        (np.int8([9]), "int4"),
        (2**40, "int32"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(invalid value|imaginary)")
def test_a_cast_that_changes_a_value_must_be_explicit(saved, value, dtype):
    restore, value = saved({"n": value}), np.asarray(value)
    target = {"n": abstract(value, sharding((1,)), dtype)}
    with pytest.raises(weft.MismatchError, match=f"saved: n: .*would change as {dtype}"):
        restore(target)
    assert_same(restore(target, {"n": ocp.ArrayRestoreArgs(dtype=dtype)})["n"], value.astype(dtype))


def test_a_cast_that_keeps_every_value_is_made(saved):
    restore = saved({"n": np.int64([3, -4]), "step": 7, "count": jnp.int32(5)})
    restored = restore({"n": jnp.zeros(2), "step": jnp.int32(0), "count": 0})
    assert_same(restored["n"], np.float32([3, -4]))
    assert_same(restored["step"], np.int32(7))
    assert repr(restored["count"]) == "5"


def test_narrowing_floats_logs_one_line(saved, caplog):
    values = random_bits((8, 8), "int16") / np.float32(7)
    restore = saved({"a": values, "b": values})
    with caplog.at_level(logging.WARNING, "weft_orbax"):
        wider = restore(dict.fromkeys("ab", np.zeros((8, 8), np.float64)))
        narrower = restore(dict.fromkeys("ab", abstract(X, sharding((8,), "a"), jnp.bfloat16)))
    assert_same(wider["a"], values.astype(np.float64))
    assert_shards(narrower["b"], values.astype(jnp.bfloat16))
    (line,) = [record.message for record in caplog.records if record.name == "weft_orbax"]
    assert "'a' from float32 to bfloat16, and 1 more" in line


def test_64_bits_are_never_narrowed_silently(saved):
    values = np.float64([1 + 2**-40])
    with jax.enable_x64():
        restore = saved({"x": jnp.asarray(values)})
    assert_same(restore()["x"], values)
    with pytest.raises(weft.MismatchError, match="x: JAX would narrow float64"):
        restore(None, {"x": ocp.ArrayRestoreArgs(sharding=sharding((1,)))})


def test_one_error_lists_every_difference(saved):
    restore = saved({"layers": [X, X], "embed": X, "old": X})
    target = {"layers": [X] * 4, "embed": np.zeros((9, 8), np.float32)}
    with pytest.raises(weft.MismatchError) as caught:
        restore(target)
    assert str(caught.value).splitlines()[1:-1] == [
        "  embed: saved as float32[8, 8], target is float32[9, 8]",
        "  layers.2: in the target, but not saved",
        "  layers.3: in the target, but not saved",
        "  old: saved as float32[8, 8], but not in the target",
    ]


def test_partial_restores_read_only_what_is_asked(saved, checkpointer):
    restore = saved({"a": X, "big": random_bits((512, 512), "float32")})
    absent = abstract(X)
    for extra, fields in [
        ({"big": ocp.PLACEHOLDER}, {}),
        ({"new": absent}, {"partial_restore": True}),
        ({"new": absent}, {"transforms": {}}),
    ]:
        restored = restore({"a": X * 0, **extra}, **fields)
        assert_same(restored.pop("a"), X)
        assert restored == extra
        assert checkpointer.stats.read_bytes < 2000


def test_a_partial_restore_that_finds_nothing_is_refused(saved):
    with pytest.raises(weft.MismatchError, match="none of the saved leaves, such as params.w"):
        saved({"params": {"w": X}})({"w": X * 0}, partial_restore=True)


def test_transforms_that_would_change_the_result_are_refused(saved):
    with pytest.raises(weft.UnsupportedError, match="type_handler_registry"):
        saved({"a": X})({"b": X}, transforms={"b": ocp.Transform(original_key="a")})


@pytest.mark.parametrize("shape", [(24, 8), (4, 4), (16, 4)])
def test_strict_false_pads_with_zeros_and_truncates(saved, shape):
    expected = np.pad(X, 16)[16:, 16:][: shape[0], : shape[1]]
    target = {"x": abstract(expected, sharding((4, 2), "a", "b"))}
    assert_shards(saved({"x": put(X, sharding((8,), "a"))})(target, strict=False)["x"], expected)


def test_restore_args_place_the_array(saved):
    restore, wanted = saved({"x": put(X, sharding((8,), "a"))}), sharding((2, 4), "b", "a")
    for fields in [
        {"sharding": wanted},
        {"mesh": wanted.mesh, "mesh_axes": wanted.spec},
        {"sharding": ocp.metadata.NamedShardingMetadata.from_jax_sharding(wanted)},
        {"sharding": Format(Layout((1, 0)), wanted)},
    ]:
        restored = restore(None, {"x": ocp.ArrayRestoreArgs(**fields)})["x"]
        assert restored.sharding == wanted
        assert_shards(restored, X)
    assert restored.format.layout.major_to_minor == (1, 0)
    assert type(restore(None, {"x": ocp.RestoreArgs(np.ndarray)})["x"]) is np.ndarray
    with pytest.raises(weft.MismatchError, match="restore_args has entries .*: y"):
        restore(None, {"y": ocp.RestoreArgs(np.ndarray)})
    with pytest.raises(weft.MismatchError, match="x: its sharding doesn't fit"):
        restore(None, {"x": ocp.ArrayRestoreArgs(sharding=sharding((3,), "a"))})


def test_an_array_in_another_device_layout_is_saved_by_value(saved):
    array = jax.device_put(X, Format(Layout((1, 0)), sharding((2,), "a")))
    assert_shards(saved({"x": array})()["x"], X)


def test_memory_kinds(saved):
    pinned = sharding((8,), "a", memory_kind="pinned_host")
    restore = saved({"x": put(X, pinned)})
    assert restore()["x"].sharding == pinned
    for wanted in (sharding((2,), "a"), sharding((2,), "a", memory_kind="pinned_host")):
        restored = restore({"x": abstract(X, wanted)})["x"]
        assert restored.sharding.memory_kind == wanted.memory_kind
        assert_shards(restored, X)


def test_a_target_from_eval_shape_under_a_mesh(saved):
    restore, mesh = saved({"x": X}), jax.make_mesh((8,), ("a",))
    with jax.set_mesh(mesh):
        spec = jax.sharding.PartitionSpec("a")
        restored = restore(jax.eval_shape(lambda: {"x": jnp.zeros((8, 8), out_sharding=spec)}))
    assert restored["x"].sharding.shard_shape((8, 8)) == (1, 8)
    assert_shards(restored["x"], X)


def test_save_args_cast(saved):
    state = {"j": put(X / 7, sharding((8,), "a")), "n": X / 7, "kept": X / 7}
    cast = ocp.SaveArgs(dtype=jnp.bfloat16)
    restored = saved(state, save_args={"j": cast, "n": cast, "kept": ocp.SaveArgs()})()
    assert_shards(restored["j"], (X / 7).astype(jnp.bfloat16))
    assert_same(restored["n"], (X / 7).astype(jnp.bfloat16))
    assert_same(restored["kept"], X / 7)


def test_a_donated_array_is_named(saved):
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(weft.UnsupportedError, match="saved: a.b: .*donated or deleted"):
        saved({"a": {"b": gone}})


@pytest.mark.parametrize("leaf", [np.str_("a"), np.bytes_(b"a"), enum.IntFlag("Flags", "a b")(3)])
def test_a_value_is_its_own_target(saved, leaf):
    assert repr(saved({"v": leaf})({"v": leaf})["v"]) == repr(leaf)


def test_a_sharding_set_in_a_metadata_target(saved, checkpointer, tmp_path):
    restore, rows = saved({"w": jnp.asarray(X)}), sharding((8,), "a")
    target = checkpointer.metadata(tmp_path / "saved").item_metadata.tree
    target["w"].sharding = ocp.metadata.NamedShardingMetadata.from_jax_sharding(rows)
    assert restore(target)["w"].sharding.is_equivalent_to(rows, 2)
    target["w"].sharding = ocp.metadata.SingleDeviceShardingMetadata("cpu:99")
    assert_same(restore(target)["w"], X)


def test_arguments_that_would_be_ignored_are_refused(saved):
    state = {"w": X}
    restore, args = saved(state), ocp.args.StandardRestore(state)
    for call, message in [
        (lambda: saved(state, args=ocp.args.StandardSave(state)), "state can't"),
        (lambda: saved(ocp.args.StandardSave(state), save_args=ocp.SaveArgs()), "save_args can't"),
        (lambda: saved(state, save_args={"w": "float16"}), "w: .* not a SaveArgs"),
        (lambda: saved(ocp.args.Composite(a=ocp.args.StandardSave(state))), "are Composite"),
        (lambda: restore(state, args=args), "target can't"),
        (lambda: restore(args, strict=False), "strict can't"),
        (lambda: restore(ocp.args.Composite(a=args)), "are Composite"),
    ]:
        with pytest.raises(weft.UnsupportedError, match=message):
            call()


def test_mistakes_get_our_errors(saved, tmp_path):
    for call, message in [
        (lambda: saved({"w": X, 0: X}), "saved: JAX can't flatten"),
        (lambda: saved({"w": X}, save_args=ocp.SaveArgs(dtype="nope")), "saved: w: 'nope' isn't"),
        (lambda: saved({"w": X})(None, ocp.RestoreArgs(dtype="nope")), "saved: w: 'nope' isn't"),
        (lambda: weft.open(tmp_path / "saved")[["w"]], "saved: .* no name"),
    ]:
        with pytest.raises(weft.UnsupportedError, match=message):
            call()


def test_keys_of_an_unknown_kind_restore_only_as_data(saved, tmp_path):
    key = jax.random.key(3)
    restore = saved({"key": key})
    with edited(tmp_path / "saved/weft.root") as root:
        root["leaves"][0][-1] = "future"
    for target in (None, {"key": key}):
        with pytest.raises(weft.MismatchError, match="key: its keys are of 'future'"):
            restore(target)
    assert_same(restore({"key": np.zeros(2, np.uint32)})["key"], np.array([0, 3], np.uint32))


@pytest.mark.parametrize("spec", [jax.sharding.PartitionSpec(), jax.sharding.PartitionSpec("a")])
def test_a_bare_partition_spec_is_refused(saved, spec):
    with pytest.raises(weft.MismatchError, match="w: its sharding is"):
        saved({"w": X})(None, {"w": ocp.ArrayRestoreArgs(sharding=spec)})
