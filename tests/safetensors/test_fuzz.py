"""Damaged headers and indexes give the right data or one of our errors, in bounded memory."""

import json
import random
import tracemalloc

import pytest
from safetensors import deserialize

import weft_orbax as weft
from tests.safetensors.files import FIRST, INDEX, contents, raw, write_set

ROUNDS = 1500
ODD_VALUES = [
    *(None, True, -1, 0, 1, 8, 1.5, 1 << 31, 1 << 63, 1 << 64, 10**400, float("nan")),
    *("", ".", "..", "a/b", "\0", "\ud800", "x" * 5000, "F4", "I32", "BOOL", FIRST, INDEX),
    *([], {}, [0], [0, 0], [8, 0], [1] * 40, [1 << 40, 1 << 40], [0, 1 << 62], [[]], {"a": 1}),
]


def scramble_bytes(rng, content, end):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(end)
        new = rng.choice([rng.randbytes(1), b"%d" % rng.randrange(10), b"", b'"', b"{[", b"\0"])
        content[at : at + rng.choice([0, 1, 1, 1, 9])] = new
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content)


def scramble_document(rng, text):
    node = document = json.loads(text)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.2:
            break
        node = node[key]
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return json.dumps(document).encode()


@pytest.fixture(autouse=True)
def bounded_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6  # A header may claim 100 MB.


def test_headers_agree_with_the_library_or_are_refused(tmp_path):
    write_set(tmp_path)
    path, rng, accepted = tmp_path / FIRST, random.Random(0), 0
    original = path.read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    for _ in range(ROUNDS):
        if rng.random() < 0.5:
            content = scramble_bytes(rng, original, end)
        else:
            content = raw(scramble_document(rng, original[8:end]), original[end:])
        path.write_bytes(content)
        try:
            read = weft.open(path).read()
        except weft.WeftError as error:
            assert FIRST in str(error)
            continue
        expected = {name: (x["shape"], bytes(x["data"])) for name, x in deserialize(content)}
        assert {name: (list(x.shape), x.tobytes()) for name, x in read.items()} == expected
        accepted += 1
    assert 0 < accepted < ROUNDS / 2


def test_indexes_give_every_array_or_are_refused(tmp_path):
    expected = contents(write_set(tmp_path))
    path, rng, accepted = tmp_path / INDEX, random.Random(0), 0
    original = path.read_bytes()
    for _ in range(ROUNDS):
        by_bytes = rng.random() < 0.5
        path.write_bytes(
            scramble_bytes(rng, original, len(original))
            if by_bytes
            else scramble_document(rng, original)
        )
        try:
            read = weft.open(tmp_path).read()
        except weft.WeftError as error:
            assert str(tmp_path) in str(error)
            continue
        assert contents(read) == expected
        accepted += 1
    assert 0 < accepted < ROUNDS / 2
