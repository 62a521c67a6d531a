"""A damaged or malformed checkpoint gets a typed error that says which file, and which array."""

import os
import re
import struct
import tracemalloc

import numpy as np
import pytest
import zstandard
from blake3 import blake3
from msgspec import msgpack

import weft_orbax as weft
from tests.format.editing import edited, read_body, write_body

RNG = np.random.default_rng(0)
STATE = {"embed": RNG.normal(size=(32, 16)).astype(np.float32), "step": 7}
FILES = ["weft.root", "*.part", "*.pack"]
RECORD = np.dtype([("key", "<u8"), ("id", "V32"), *[(f, "<u4") for f in ("pack", "at", "length")]])


@pytest.fixture
def saved(tmp_path):
    weft.save(tmp_path / "step", STATE)
    return tmp_path / "step"


def only(folder, pattern):
    (file,) = folder.glob(pattern)
    return file


def assert_refused(folder, file, cause="", array="embed", kind=weft.CorruptError):
    """By reading and by verifying, and without allocating much."""
    for use in (lambda checkpoint: checkpoint["embed"][:64], weft.Checkpoint.verify):
        tracemalloc.start()
        try:
            with pytest.raises(kind, match=cause or None) as caught:
                use(weft.open(folder, threads=1))
            assert tracemalloc.get_traced_memory()[1] < 32 << 20
        finally:
            tracemalloc.stop()
        message = str(caught.value)
        assert str(folder) in message
        assert file.name in message
        assert not array or f" {array}: " in message


def array_in(file):
    """A root that fails its checksum can't be trusted to name one."""
    return None if file.name == "weft.root" else "embed"


@pytest.mark.parametrize("pattern", FILES)
def test_a_flipped_bit_in_any_byte(saved, pattern):
    file = only(saved, pattern)
    content, named = file.read_bytes(), array_in(file) or ""
    for at in range(len(content)):
        file.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        try:
            embed = weft.open(saved, threads=1)["embed"][...]
        except weft.CorruptError as error:
            assert re.search(f"{named}.*{file.name}", str(error)), at
        else:  # A zstd frame has a few bits that don't bear on its content.
            assert pattern == "*.pack"
            np.testing.assert_array_equal(embed, STATE["embed"])


@pytest.mark.parametrize("pattern", FILES)
@pytest.mark.parametrize(
    "change",
    [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b + b"\0", lambda b: b + b],
    ids=["emptied", "cut", "cut by a byte", "extended by a byte", "doubled"],
)
def test_a_cut_or_extended_file(saved, pattern, change):
    file = only(saved, pattern)
    file.write_bytes(change(file.read_bytes()))
    assert_refused(saved, file, "cut or extended|should have", array_in(file))


@pytest.mark.parametrize("pattern", FILES)
def test_a_missing_file(saved, pattern):
    file = only(saved, pattern)
    file.unlink()
    kind = weft.CorruptError if array_in(file) else weft.NotFoundError
    assert_refused(saved, file, "is missing", array_in(file), kind)


@pytest.mark.parametrize("pattern", FILES)
@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_directory_or_pipe_in_a_files_place(saved, pattern, make):
    file = only(saved, pattern)
    file.unlink()
    make(file)
    with pytest.raises(weft.WeftError, match=str(saved)):
        weft.open(saved).read()


@pytest.mark.parametrize("pattern", ["*.part", "*.pack"])
def test_the_file_of_another_save(saved, tmp_path, pattern):
    weft.save(tmp_path / "other", {"embed": -STATE["embed"]})
    file = only(saved, pattern)
    file.write_bytes(only(tmp_path / "other", pattern).read_bytes())
    assert_refused(saved, file)


def test_damage_names_only_the_arrays_that_it_hits(tmp_path):
    state = {"a": np.arange(100, dtype=np.uint8), "b": np.arange(100, 200, dtype=np.uint8)}
    weft.save(tmp_path, state, compression="none")
    pack = only(tmp_path, "*.pack")
    pack.write_bytes(pack.read_bytes().replace(bytes([150, 151]), b"\0\0"))
    checkpoint = weft.open(tmp_path)
    np.testing.assert_array_equal(checkpoint["a"], state["a"])
    with pytest.raises(weft.CorruptError, match=r"is damaged:\n  b: [^\n]*match its id$"):
        checkpoint.verify()


@pytest.mark.parametrize(
    ("header", "cause", "kind"),
    [
        (b"WEFTROOT\2\0\0\0", "in format 2.*upgrade weft-orbax", weft.VersionError),
        (b"WEFTROOT\0\0\0\0", "not a root file", weft.CorruptError),
        (b"WEFTPART\1\0\0\0", "not a root file", weft.CorruptError),
    ],
)
def test_another_version_or_kind(saved, header, cause, kind):
    file = saved / "weft.root"
    content = header + b"a body that this release doesn't know"
    file.write_bytes(content + blake3(content).digest())
    assert_refused(saved, file, cause, None, kind)


def owners(*ranks):
    return struct.pack(f"<{len(ranks)}I", *ranks)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ([[[4, 32], [0, 16]], [32, 16], owners(0)], "leave a hole"),
        ([[[], [0, 16]], [32, 16], owners()], "leave a hole"),
        ([[[0, 16, 32], [0, 16]], [32, 16], owners(0)], "leave a hole"),
        ([[[0, 32], [0, 16]], [32, 16], owners(1)], "belongs to no index part"),
        ([[[0, 20, 12, 32], [0, 16]], [32, 16], owners(0, 0, 0)], "shards overlap"),
        ([[[0, 32], [0, 16]], [32, 16], owners(0, 0)], "overlap"),
        ([[[0, -32], [0, 16]], [32, 16], owners(0)], "overlap"),
        ([[[0, 2**62], [0, 2**62]], [32, 16], owners(0)], "over the limit of 16 TiB"),
        ([[[0], [0, 2**63]], [32, 16], owners()], "over the limit of 16 TiB"),
        ([[[0, 2**30], [0, 16]], [2**30, 16], owners(0)], "over the limit of 4 MiB"),
        ([[[0, 2**36], [0, 16]], [1, 1], owners(0)], "more than 268435456 tiles"),
        ([[[0, 2**30], [0, 16]], [2**16, 16], owners(0)], "more tiles than index part 0"),
        ([[[0, 32], [0, 16]], [0, 16], owners(0)], "grid doesn't fit"),
        ([[[0, 32], [0, 16]], [32], owners(0)], "grid doesn't fit"),
        ([[[0, 1]] * 33, [1] * 33, owners(0)], "more than 32 axes"),
    ],
)
def test_holes_overlaps_and_absurd_sizes_in_the_root(saved, layout, cause):
    with edited(saved / "weft.root") as root:
        root["layouts"] = [layout]
    assert_refused(saved, saved / "weft.root", cause)


@pytest.mark.parametrize(
    ("field", "content", "cause"),
    [
        (1, [["dict", "step"]], "step: two leaves claim this place"),
        (2, "object", "embed: unknown dtype"),
        (3, 8, "embed: float32 can't have 8 planes"),
        (4, 1, "embed: its layout is missing"),
        (6, 0, "embed: its sharding is missing"),
    ],
)
def test_a_bad_array_entry(saved, field, content, cause):
    with edited(saved / "weft.root") as root:
        root["leaves"][0][field] = content
    assert_refused(saved, saved / "weft.root", cause, None)


def test_a_huge_array_whose_part_is_said_to_be_huge(saved):
    with edited(saved / "weft.root") as root:
        root["layouts"] = [[[[0, 2**24], [0, 16]], [1, 16], owners(0)]]
        root["parts"][0][0] = 2**30
    assert_refused(saved, only(saved, "*.part"), "doesn't match the root")


def test_a_smaller_shape_than_the_tile_has(saved):
    with edited(saved / "weft.root") as root:
        root["layouts"][0][0][0] = [0, 31]
    assert_refused(saved, only(saved, "*.pack"), "is damaged")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("key", 1, r"a hole at \[\(0, 32\), \(0, 16\)\]"),
        ("pack", 1, "in an unlisted pack"),
        ("at", 2**32 - 1, "outside its pack"),
        ("length", 2**32 - 1, "too long"),
    ],
)
def test_a_bad_tile_record(saved, field, value, cause):
    with edited(file := only(saved, "*.part")) as part:
        records = np.frombuffer(part["tiles"], RECORD).copy()
        records[field] = value
        part["tiles"] = records.tobytes()
    assert_refused(saved, file, cause)


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("tiles", lambda tiles: tiles * 2, "tiles overlap"),
        ("tiles", lambda tiles: tiles[:-1] + b"\0\0", "cut short"),
        ("tiles", lambda tiles: tiles + b"\1" + tiles[1:], "2 tiles where the root has 1"),
        ("packs", lambda packs: packs * 2, "listed twice"),
        ("rank", lambda rank: 1, "another save or process"),
    ],
)
def test_a_bad_part(saved, field, change, cause):
    with edited(file := only(saved, "*.part")) as part:
        part[field] = change(part[field])
    assert_refused(saved, file, cause)


@pytest.mark.parametrize("name", ["../outside", "/outside", "0" * 32 + "\n", "0" * 29 + "/..", ""])
def test_a_pack_name_that_is_a_path(saved, name):
    with edited(file := only(saved, "*.part")) as part:
        part["packs"][0][0] = name
    assert_refused(saved, file, "malformed")


@pytest.mark.parametrize(
    "fields",
    [
        {"save": "../outside"},
        {"store": ["../outside", "/"]},
        {"store": ["0" * 16, "nul\0"]},
        {"store": ["0" * 16, "/", "more"]},
        {"unknown": 1},
    ],
)
def test_a_bad_root_field(saved, fields):
    with edited(saved / "weft.root") as root:
        root.update(fields)
    assert_refused(saved, saved / "weft.root", "malformed", None)


def test_a_frame_that_expands_past_its_tile(saved):
    frame = zstandard.compress(bytes(64 << 20))
    stored = struct.pack("<4I", len(frame), 0, 0, 0) + frame
    (pack := only(saved, "*.pack")).write_bytes(stored)
    with edited(only(saved, "*.part")) as part:
        part["packs"][0][1] = len(stored)
        part["tiles"] = part["tiles"][:-4] + struct.pack("<I", len(stored))
    assert_refused(saved, pack, "wrong length")


# Each of these nested arrays claims an item for every byte that follows.
PROMISES = b"\xdd\x00\x04\x00\x00" * 200 + bytes(1 << 18)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xdd\x7f\xff\xff\xff",
        PROMISES,
        b"\x92\xa4list" * 150 + b"\xc0",
        b"\x92\xa4list" * 50_000 + b"\xc0",
        msgpack.encode(["eval", "1"]),
        msgpack.encode(["set", ["list"]]),
        msgpack.encode(["dict", 1]),
        msgpack.encode(["array", "object", [1], bytes(8)]),
        msgpack.encode(["array", "uint8", [2**40], b"\0"]),
        msgpack.encode(["array", "uint8", [-1], b"\0"]),
        msgpack.encode(["scalar", "uint8", [2], b"\0\0"]),
    ],
    ids=lambda data: data[:16].hex() + f"-{len(data)}",
)
def test_a_malformed_value(saved, data):
    with edited(saved / "weft.root") as root:
        root["leaves"][1][2] = data
    assert_refused(saved, saved / "weft.root", "malformed value", "step")


@pytest.mark.parametrize("tail", [b"\xdd\x7f\xff\xff\xff", b"\x90\x00"])
def test_a_root_that_promises_too_much_or_goes_on(saved, tail):
    root = read_body(file := saved / "weft.root")
    root["shardings"] = root.pop("shardings")
    write_body(file, msgpack.encode(root)[:-1] + tail)
    assert_refused(saved, file, "malformed", None)
