import json
import math
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import weft_orbax as weft
from weft_orbax import Mapping, Rule
from weft_orbax.core import casts, dtypes, geometry, tree
from weft_orbax.core.checkpoint import Checkpoint
from weft_orbax.core.leaves import host_leaf
from weft_orbax.core.mapping import lazy
from weft_orbax.core.options import Options
from weft_orbax.core.source import Request
from weft_orbax.core.stats import Meter


class InMemory:
    """A source that keeps the requests of each read."""

    path, metadata, fingerprint, identity = "memory", None, None, ""

    def __init__(self, state):
        self.data = dict(host_leaf(*pair) for pair in tree.flatten(state))
        self.leaves = list(self.data)
        self.reads = []

    def read(self, requests, meter):
        self.reads.append([(request.array.name, request.box) for request in requests])
        for request in requests:
            assert request.out.shape == geometry.shape_of(request.box)
            block = self.data[request.array][sliced(request.box)]
            request.put((...,), dtypes.bits(block))


def sliced(box):
    return (*[slice(*span) for span in box], ...)


def numbers(*shape, start=0, dtype=np.int32):
    return np.arange(start, start + math.prod(shape)).reshape(shape).astype(dtype)


def mapped(state, *rules):
    source = InMemory(state) if isinstance(state, dict) else state
    return Checkpoint(Mapping(rules).apply(source), Options())


def assert_holds(view, expected):
    assert sorted(view) == sorted(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(view[name], value, strict=True, err_msg=name)


@st.composite
def cases(draw):
    """A rule with every kind of step, a state for it, and NumPy's result."""
    sizes = {name: draw(st.integers(1, 4)) for name in "abcde"[: draw(st.integers(0, 5))]}

    def end(numbered):
        rest, groups = draw(st.permutations([name for name in sizes if name not in numbered])), []
        while rest:
            count = draw(st.sampled_from([1, 1, 2, 2, 3, 0]))
            groups, rest = [*groups, rest[:count]], rest[count:]
        return numbered, groups

    order = draw(st.permutations(list(sizes)))
    stacked, unstacked = draw(st.integers(0, 2)), draw(st.integers(0, 2))
    ends = [end(order[:stacked]), end(order[stacked : stacked + unstacked])]
    dtype = draw(st.sampled_from([np.int16, np.float32, np.complex128]))
    whole = numbers(*sizes.values(), dtype=dtype)
    listed, options, names, states = draw(st.sampled_from([None, 0, 1])), {}, [], []
    for side, (numbered, groups) in enumerate(ends):
        shape = [math.prod(sizes[name] for name in group) for group in groups]
        counts = [sizes[name] for name in numbered]
        flat = [*numbered, *(name for group in groups for name in group)]
        array = whole.transpose([list(sizes).index(name) for name in flat]).reshape(counts + shape)
        pattern = ".".join(["xy"[side], *(f"{{{name}}}" for name in numbered)])
        state = {
            pattern.format(**dict(zip(numbered, at))): array[(*at, ...)]
            for at in np.ndindex(*counts)
        }
        if listed == side and (long := [axis for axis, n in enumerate(shape) if n > 1]):
            along = draw(st.sampled_from(long))
            cut = draw(st.integers(1, shape[along] - 1))
            options = {"along": along - len(shape), "parts": (cut, shape[along] - cut)}
            state = {
                f"{name}.{suffix}": part
                for name, value in state.items()
                for suffix, part in zip("pq", np.split(value, [cut], along))
            }
            pattern = [f"{pattern}.p", f"{pattern}.q"]
        names.append(pattern)
        states.append(state)
    axes = " -> ".join(" ".join(f"({' '.join(g)})" for g in groups) for _, groups in ends)
    return Rule(*names, axes, sizes=sizes, **options), *states


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(cases(), st.integers(0, 2**32), st.sampled_from([1, 4, 1 << 13]), st.booleans())
def test_any_box_of_any_rule_equals_numpy(case, seed, shortest_row, cast):
    rule, state, expected = case
    rng, source = np.random.default_rng(seed), InMemory(state)
    view = Mapping([rule]).apply(source)
    requests, checks = [], []
    for leaf in view.leaves:
        for _ in range(3):
            box = tuple(tuple(sorted(rng.choice(n + 1, 2, False).tolist())) for n in leaf.shape)
            box = tuple(a if rng.random() < 0.5 else (0, n) for a, n in zip(box, leaf.shape))
            want = expected[leaf.name][sliced(box)]
            want = want.astype(np.complex64) if cast else want
            order, steps = rng.permutation(want.ndim), rng.choice([1, 1, 2, -1], want.ndim)
            room = np.zeros([want.shape[a] * abs(steps[a]) for a in order], want.dtype)
            out = room.transpose(np.argsort(order))[(*[slice(None, None, s) for s in steps], ...)]
            requests.append(Request(leaf, box, out, casts.choose(leaf, want.dtype.name, "")))
            checks.append((out, want))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_SHORTEST_ROW", shortest_row)
        view.read(requests, Meter())
    for out, want in checks:
        np.testing.assert_array_equal(out, want)
    assert len(source.reads) == 1
    if shortest_row == 1:
        asked = sum(math.prod(geometry.shape_of(box)) for _, box in source.reads[0])
        assert asked == sum(want.size for _, want in checks)
    assert_holds(Checkpoint(view, Options()), expected)
    assert_holds(mapped(expected, rule.inverse()), state)
    assert_holds(mapped(view, rule.inverse()), state)


def test_renames_carry_placeholders_and_the_rest_passes_through():
    state = {"layers": [{"w": numbers(2), "b": 1.5}, {"w": numbers(3), "b": 2.5}], "step": 7}
    state["opt"] = {"mu": {"w": numbers(1)}, "count": np.int64(3)}
    view = mapped(
        state, Rule("layers.{n}.w", "layers.{n}.kernel"), Rule("opt.{rest...}", "adam.{rest}")
    )
    np.testing.assert_equal(
        view.read(),
        {
            "layers": [{"b": 1.5, "kernel": numbers(2)}, {"b": 2.5, "kernel": numbers(3)}],
            "step": 7,
            "adam": {"mu": {"w": numbers(1)}, "count": 3},
        },
    )
    assert type(view.read()["adam"]["count"]) is np.int64


def test_two_names_can_be_swapped():
    view = mapped({"a": numbers(1), "b": numbers(2)}, Rule("a", "b"), Rule("b", "a"))
    assert_holds(view, {"a": numbers(2), "b": numbers(1)})


def test_layers_stack_in_numeric_order_on_any_axis():
    layers = [numbers(2, 3, start=n) for n in range(12)]
    state = {f"layer_{n}": layers[n] for n in sorted(range(12), key=str)}
    view = mapped(state, Rule("layer_{n}", "all", "a ... -> a n ... 1"))
    assert_holds(view, {"all": np.stack(layers, 1)[..., None]})


def test_empty_arrays_keep_their_place():
    view = mapped({"a": numbers(0, 6)}, Rule("a", "b", "x (y z) -> z (x y)", sizes={"y": 2}))
    assert_holds(view, {"b": numbers(3, 0)})


def test_drops_are_explicit_and_unread():
    source = InMemory({"opt": {"a": numbers(2), "b": [1]}, "qkv": numbers(6)})
    rules = Rule("opt.{any...}", None), Rule("qkv", ["q", None, "v"], along=0)
    assert_holds(mapped(source, *rules), {"q": numbers(2), "v": numbers(2, start=4)})
    assert source.reads == [[("qkv", ((0, 2),))], [("qkv", ((4, 6),))]]
    assert_holds(mapped({"w": numbers(2)}, rules[0].inverse()), {"w": numbers(2)})
    with pytest.raises(weft.UnsupportedError, match="no inverse: it drops a part"):
        Mapping(rules).inverse()


TIED = Rule("embed", "input"), Rule("embed", "output", "v e -> e v")


def test_a_tie_copies_one_way_and_compares_the_other():
    embed = numbers(5, 3)
    assert_holds(mapped({"embed": embed}, *TIED), {"input": embed, "output": embed.T})
    back = Mapping(TIED).inverse().rules
    assert_holds(mapped({"input": embed, "output": embed.T}, *back), {"embed": embed})
    with pytest.raises(weft.MismatchError, match="embed: tied to both input and output, which dif"):
        mapped({"input": embed, "output": embed.T + (embed.T == 7)}, *back).read()


def test_a_tied_array_is_decoded_once(tmp_path):
    embed = numbers(1500, 1200)
    weft.save(tmp_path, {"embed": embed})
    view = mapped(weft.open(tmp_path).source, *TIED)
    np.testing.assert_equal(view.read(), {"input": embed, "output": embed.T})
    assert view.stats.raw_bytes == embed.nbytes


def test_a_slice_of_stacked_heads_reads_only_its_tiles(tmp_path):
    layers = [numbers(2048, 1024, start=n) for n in range(3)]
    weft.save(tmp_path, {"layers": layers})
    rule = Rule("layers.{n}", "query", "(heads d) e -> e n heads d", sizes={"heads": 16})
    view = mapped(weft.open(tmp_path).source, rule)
    expected = np.stack([w.T.reshape(1024, 16, 128) for w in layers], 1)
    np.testing.assert_array_equal(view["query"][:, 1, 8:, :64], expected[:, 1, 8:, :64])
    assert view.stats.raw_bytes == layers[0].nbytes // 2


def test_a_function_runs_once_a_leaf_and_is_undone():
    seen = []

    def widen(scale):
        seen.append(scale.tolist())
        return np.pad(scale.astype(np.float32) + 1, (0, 1))

    def undo(scale):
        return (scale[:-1] - 1).astype(ml_dtypes.bfloat16)

    state = {f"norm.{n}": numbers(2, start=n + 1, dtype=ml_dtypes.bfloat16) for n in range(2)}
    rule = Rule("norm.{n}", "scale", "e -> e n", function=widen, undo=undo)
    view = Mapping([rule]).apply(InMemory(state))
    out = np.empty((3, 2), np.float64)
    (leaf,) = view.leaves
    cast = casts.choose(leaf, "float64", "")
    view.read(
        [Request(leaf, ((r, r + 1), (0, 2)), out[r : r + 1], cast) for r in range(3)], Meter()
    )
    np.testing.assert_array_equal(out, [[2, 3], [3, 4], [0, 0]])
    assert seen == [[0, 0], [1, 2], [2, 3]]
    assert_holds(mapped(view, rule.inverse()), state)
    assert rule.inverse().inverse() == rule


def test_a_function_takes_plain_values():
    assert mapped({"step": 4}, Rule("step", "next", function=lambda n: n + 1))["next"] == 5


def test_a_function_whose_shape_depends_on_the_data_is_refused():
    view = mapped({"a": numbers(3)}, Rule("a", "b", function=np.unique))
    with pytest.raises(weft.MismatchError, match=r"made int32\[3\] of a, but int32\[1\] of zeros"):
        view.read()


def test_a_failing_function_says_where():
    with pytest.raises(IndexError, match="memory: the rule 'a' -> 'b': in its function, on a"):
        mapped({"a": numbers(3)}, Rule("a", "b", function=lambda a: a[9]))


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([Rule("a", "c", "(x y) -> y x", sizes={"y": 2})], lambda a: a.reshape(-1, 2).T),
        ([Rule("a", "c"), Rule("b", "c")], lambda a: a),
    ],
)
def test_temporaries_and_requests_stay_bounded(rules, expected):
    array = np.arange(24 << 20, dtype=np.int32)
    source = InMemory({"a": array, "b": array})
    view = mapped(source, *rules)
    tracemalloc.start()
    try:
        result = view["c"][...]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(result, expected(array))
    assert peak - result.nbytes < 40 << 20
    assert sum(map(len, source.reads)) < 100


def test_damage_is_reported_under_the_mapped_name(tmp_path):
    weft.save(tmp_path, {"embed": numbers(4, 4)})
    next(tmp_path.glob("*.pack")).unlink()
    with pytest.raises(weft.CorruptError, match=r"input: embed: .*\n  output: embed: .* missing"):
        mapped(weft.open(tmp_path).source, *TIED).verify()


STACK = Rule("l.{n}", "all", "a -> n a")
TWO = numbers(2)


@pytest.mark.parametrize(
    ("state", "rules", "message"),
    [
        ({"weight": TWO}, [Rule("wieght", "w")], r"matches no leaf \(the closest is weight\)"),
        ({"weight": TWO}, [Rule("opt.{all...}", None)], "matches no leaf"),
        ({"l": {0: TWO, 2: TWO}}, [STACK], "l.1 is missing"),
        ({"l": {"0": TWO, "01": TWO}}, [STACK], "l.1 is missing"),
        ({"l": [TWO]}, [Rule("l.{n}", "all", "a -> n a", sizes={"n": 2})], "1 where n=2 should"),
        ({"l": [TWO, numbers(3)]}, [STACK], r"stack l.0 as int32\[2\] and l.1 as int32\[3\]"),
        ({"l": [TWO, TWO * 1.0]}, [STACK], r"and l.1 as float64\[2\]"),
        ({"l": [TWO, 5]}, [STACK], "l.1 is a plain int, not an array"),
        ({"l": [[TWO, TWO], [TWO]]}, [Rule("l.{n}.{e}", "a", "a -> n e a")], "l.1.1 is missing"),
        ({"l.0": TWO, "l": [TWO]}, [STACK], "l.0 is ambiguous"),
        ({"q": TWO}, [Rule(["q", "k"], "qk", along=0, optional=True)], "k is missing"),
        ({"q": TWO, "k": numbers(4)}, [Rule(["q", "k"], "qk", along=0)], r"lengths \[2, 4\]"),
        ({"q": TWO, "k": numbers(2, 1)}, [Rule(["q", "k"], "qk", along=0)], "can't join"),
        ({"qk": numbers(5)}, [Rule("qk", ["q", "k"], along=0)], "doesn't divide"),
        ({"qk": TWO}, [Rule("qk", ["q", "k"], along=1)], "has no axis 1"),
        ({"a": TWO}, [Rule("a", "b", "x y -> y x")], "doesn't have 2 axes"),
        ({"a": TWO}, [Rule("a", "b", "(x y) -> y x")], "all but one of x, y"),
        ({"a": TWO}, [Rule("a", "b", "(x y) -> y x", sizes={"x": 3})], "2 where x=3 x y should"),
        ({"a": TWO}, [Rule("a", "b", "1 ->")], "2 where 1 should be"),
        ({"a": numbers(0, 2)}, [Rule("a", "b.{n}", "n x -> x")], "has no layers"),
        ({"a": TWO, "b": TWO}, [Rule("a", "b")], "puts b where another leaf is"),
        ({"a": TWO, "b.c": TWO}, [Rule("a", "b.c")], "puts b.c where another leaf is"),
        ({"a": TWO, "b": TWO}, [Rule("a", "b.c")], "puts b.c where another leaf is"),
        ({"a": TWO, "b": numbers(3)}, [Rule("a", "c"), Rule("b", "c")], "c: can't tie a as"),
        ({"a": 1, "b": 2}, [Rule("a", "c"), Rule("b", "c")], "c: tied to a and to a leaf that"),
    ],
)
def test_nothing_is_lost_or_guessed(state, rules, message):
    with pytest.raises(weft.MismatchError, match=f"^memory: .*{message}"):
        mapped(state, *rules)


def test_an_optional_rule_may_match_nothing():
    assert_holds(mapped({"a": TWO}, Rule("b", "c", optional=True)), {"a": TWO})


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((1, "b"), {}, "source: Expected"),
        (("a.{n", "b"), {}, "stray brace"),
        (("a.{n}.{n}", "b.{n}"), {}, "repeats a placeholder"),
        (("a.{n}", "b"), {}, "n must be on both sides"),
        (("a", "b", "x y -> x"), {}, "y must be on both sides"),
        (("a", "b", "... x -> x"), {}, r"\.\.\. must be on both sides"),
        (("a", "b", "x x -> x x"), {}, "x is on one side twice"),
        (("a", "b", "x y"), {}, "should read like"),
        (("a", "b", "(x (y z)) -> x y z"), {}, "should read like"),
        (("a", "b", "x 2 -> x"), {}, "should read like"),
        (("a", "b", "x -> x"), {"sizes": {"y": 2}}, "y, which is no axis"),
        (("a", "b", "x -> x"), {"sizes": {"x": 0}}, "sizes: Expected"),
        (("a", ["b", "c"]), {}, "to tie leaves, write a rule for each"),
        (("a", ["b", "b"]), {"along": 0}, "listed twice"),
        (("a.{n}", ["b.{n}", "c"]), {"along": 0}, "same placeholders"),
        (("a", ["b", "c"]), {"along": 0, "parts": [1]}, "one number for each name"),
        ((["a", "b"], ["c", "d"]), {"along": 0}, "joins or splits, not both"),
        ((["a", None], "c"), {"along": 0}, "every part of a join needs a name"),
        (("a", None, "x -> x"), {}, "a rule that drops"),
        (("a", "b"), {"function": "abs"}, "must be functions"),
        (("a", "b"), {"undo": abs}, "needs a `function`"),
        (("a", "b"), {"function": abs, "on": "both"}, "`on` must be"),
    ],
)
def test_a_malformed_rule_is_refused_when_it_is_made(args, options, message):
    with pytest.raises(weft.UnsupportedError, match=message):
        Rule(*args, **options)


def test_a_function_needs_an_undo_to_be_inverted():
    with pytest.raises(weft.UnsupportedError, match="give its function an `undo`"):
        Mapping([Rule("a", "b", function=abs)]).inverse()


def test_a_mapping_takes_only_rules():
    with pytest.raises(weft.UnsupportedError, match="a list of weft.Rule"):
        Mapping({"a": "b"})


def test_a_mapping_loads_from_json_and_pickles(tmp_path):
    split = {"source": "a", "target": ["b", "c"], "axes": "x y -> y x", "along": 0, "parts": [2, 1]}
    (tmp_path / "map.json").write_text(json.dumps([split, {"source": "d", "target": None}]))
    mapping = pickle.loads(pickle.dumps(Mapping.from_json(tmp_path / "map.json")))
    assert mapping == Mapping([Rule(**split), Rule("d", None)])
    a = numbers(2, 3)
    assert_holds(mapped({"a": a, "d": 1}, *mapping.rules), {"b": a.T[:2], "c": a.T[2:]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[", "not a JSON list of rules"),
        ('{"a": "b"}', "not a JSON list of rules"),
        ('[{"source": "a"}]', "it needs source and target"),
        ('[{"source": "a", "target": "b", "function": "print"}]', "may have axes, sizes"),
        ('[{"source": "a", "target": "b", "along": "0"}]', "along: Expected"),
    ],
)
def test_bad_json_names_the_file(tmp_path, content, message):
    (tmp_path / "map.json").write_text(content)
    with pytest.raises(weft.UnsupportedError, match=f"map.json: .*{message}"):
        Mapping.from_json(tmp_path / "map.json")


def test_missing_json_names_the_file(tmp_path):
    with pytest.raises(weft.StorageError, match="map.json"):
        Mapping.from_json(tmp_path / "map.json")
