"""Mutated manifests give the right data or a typed error, in bounded time and memory.

With its checksums made valid again, a mutated root may be another sound checkpoint. The right data
is then what the plain reader makes of it. WEFT_FUZZ_CASES sets how many cases each fixture gets.
"""

import collections
import faulthandler
import os
import random
import resource
import shutil
import sys

import psutil
import pytest
from blake3 import blake3
from msgspec import DecodeError, Raw, msgpack

import weft_orbax as weft
from tests.format.contents import FIXTURES
from tests.format.editing import read_body, write_body
from tests.format.plain_reader import Bits, PlainReader
from weft_orbax.core.values import Pickled

CASES = int(os.environ.get("WEFT_FUZZ_CASES", 400))
SPARE_MEMORY = 1 << 30
SECONDS_A_CASE = 30

NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 4, 8, 255, 2**20, 2**31, 2**32, 2**44, 2**63, 2**64 - 1]
TEXTS = ["", "\0", "../up", "x" * 5000, "array", "value", "scalar", "set", "dict", "list", "int"]
TEXTS += ["uint8", "float32", "complex128", "object", "0" * 16, "0" * 32]
ODDITIES = [None, True, 0.5, float("nan"), b"", b"\xff" * 4, [], [[]], {}, msgpack.Ext(1, b"")]
# Headers that promise a huge array, map, string or bin; bad UTF-8; a timestamp; deep nesting.
SNIPPETS = [bytes([code]) + b"\x7f\xff\xff\xff" for code in (0xDD, 0xDF, 0xDB, 0xC6)]
SNIPPETS += [b"\xa1\xff", b"\xc7\x0c\xff" + b"\0" * 4 + b"\x7f" * 8, b"\x91" * 100_000]


def mutate_bytes(content, rng):
    at = rng.randrange(len(content) + 1)
    head, tail = content[:at], content[at:]
    flipped = bytes([byte ^ 1 << rng.randrange(8) for byte in tail[:1]])
    return rng.choice(
        [
            head + flipped + tail[1:],
            head + flipped + tail[1:],
            head + rng.randbytes(1) + tail[1:],
            head + b"\xff" * len(tail[:4]) + tail[4:],
            head + rng.choice(SNIPPETS) + tail[1:],
            head + tail[rng.choice([1, 4, 52]) :],
            head,
            content + tail,
        ]
    )


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], list | dict):
            yield from places(node[key])


def mutate_structure(body, rng):
    field = rng.choice(list(body))
    inside = places(body[field]) if isinstance(body[field], list) else []
    parent, key = rng.choice([(body, field), *inside])
    old, move = parent[key], rng.random()
    if move < 0.08:
        del parent[key]
    elif move < 0.16 and isinstance(parent, list):
        parent.insert(rng.randrange(len(parent)), old)
    elif move < 0.3:
        parent[key] = rng.choice([*ODDITIES, *NUMBERS, *TEXTS, *map(Raw, SNIPPETS)])
    elif isinstance(old, int):
        parent[key] = rng.choice([*NUMBERS, *[old - 1, old + 1, 2 * old] * 3])
    elif isinstance(old, str):
        parent[key] = rng.choice(TEXTS)
    elif isinstance(old, bytes):
        parent[key] = mutate_bytes(old, rng) if move < 0.9 else rng.choice(SNIPPETS)
    elif isinstance(old, list):
        parent[key] = rng.choice([old[::-1], old[1:], old * 2, old * 40])


def mutate(folder, rng):
    """Changes one file. True if only the original data can still be right."""
    file = rng.choice([folder / "weft.root", rng.choice(sorted(folder.glob("*.part")))])
    content, way = file.read_bytes(), rng.random()
    if way < 0.1:
        file.write_bytes(mutate_bytes(content, rng))
        return True
    if way < 0.4:
        write_body(file, mutate_bytes(content[12:-32], rng))
    else:
        body = read_body(file)
        mutate_structure(body, rng)
        write_body(file, msgpack.encode(body))
    return file.suffix == ".part"


def summary(leaf):
    if isinstance(leaf, weft.Array):
        return leaf.info.dtype, leaf.shape, leaf.digest()
    if isinstance(leaf, Bits):
        return leaf.dtype, leaf.shape, blake3(leaf.content).hexdigest()
    return repr(("pickle", leaf.data) if isinstance(leaf, Pickled) else leaf)


def judge(folder, original, unchanged):
    """Raises if the package gives wrong data, or an error that isn't ours."""
    try:
        checkpoint = weft.open(folder, threads=1, share=False, memory_limit=32 << 20)
    except weft.WeftError:
        return "refused"
    try:
        plain = PlainReader(folder)
        assert list(checkpoint) == plain.names
    except DecodeError:  # The change is in a field that readers skip.
        unchanged = True
    checkpoint.tree()
    whole = True
    for position, leaf in enumerate(checkpoint.source.leaves):
        try:
            found = summary(weft.Array(checkpoint, leaf) if hasattr(leaf, "dtype") else leaf.value)
        except weft.WeftError:
            whole = False
            continue
        assert found == (original[position] if unchanged else summary(plain.leaf(position)))
    try:
        checkpoint.verify()
    except weft.WeftError:
        return "damaged"
    assert whole, "verify passed, and a read failed"
    return "whole"


def fuzz(rank, folder, cases):
    cap = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    manifest = {file: file.read_bytes() for file in [folder / "weft.root", *folder.glob("*.part")]}
    plain = PlainReader(folder)
    original = [summary(plain.leaf(position)) for position in range(len(plain.names))]
    outcomes, failures = collections.Counter(), {}
    for seed in range(cases):
        print("seed", seed, file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
        unchanged = mutate(folder, random.Random(seed))
        try:
            outcomes[judge(folder, original, unchanged)] += 1
        except Exception as error:
            failures[seed] = repr(error)[:200]
        for file, content in manifest.items():
            file.write_bytes(content)
    faulthandler.cancel_dump_traceback_later()
    return outcomes, failures


@pytest.mark.parametrize("name", ["numpy", "grid", "orbax/5/default", "dcp", "store/second/2"])
def test_every_outcome_is_right_data_or_a_typed_error(name, tmp_path, processes):
    top = name.split("/")[0]
    shutil.copytree(FIXTURES / top, tmp_path / top)
    ((outcomes, failures),) = processes(fuzz, 1, tmp_path / name, CASES)
    assert failures == {}
    assert outcomes.keys() == {"refused", "damaged", "whole"}
