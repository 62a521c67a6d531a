import threading

import fsspec
import numpy as np
import psutil
import pytest
from etils import epath
from numpy.testing import assert_equal

import weft_orbax as weft
from tests.fixtures.processes import free_port
from tests.fixtures.servers import address, proxy
from weft_orbax.storage import open_folder

MIB = 1 << 20


def rewrite(url, change):
    above, _, name = url.rpartition("/")
    folder = open_folder(above)
    content = change(folder.read(name, 1 << 30))
    folder.delete(name) if content is None else folder.replace(name, content)


def flip(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def test_round_trip(bucket, state):
    weft.save(epath.Path(bucket) / "step", state | {"note": "hi"})
    checkpoint = weft.open(f"{bucket}/step/")
    assert_equal(checkpoint.read(), state | {"note": "hi"})
    checkpoint.verify()
    assert_equal(checkpoint["w"][10:20, 1500:], state["w"][10:20, 1500:])
    assert checkpoint.stats.read_bytes < state["w"].nbytes / 2


def test_another_client_can_download_a_checkpoint(bucket, state, tmp_path):
    weft.save(bucket, state)
    client, path = fsspec.url_to_fs(bucket)
    for name in client.find(path):
        (tmp_path / name.rpartition("/")[2]).write_bytes(client.cat_file(name))
    assert_equal(weft.open(tmp_path).read(), state)


def test_overwriting_leaves_only_the_new_save(bucket, state, objects):
    weft.save(bucket, state)
    caught_out = weft.open(bucket)
    with pytest.raises(weft.ExistsError):
        weft.save(bucket, state)
    stats = weft.save(bucket, {"w": -state["w"]}, overwrite=True)
    assert_equal(weft.open(bucket).read(), {"w": -state["w"]})
    assert sum(objects(bucket).values()) == stats.written_bytes
    with pytest.raises(weft.CorruptError, match="replaced while it was being read"):
        caught_out.read()


def test_a_failed_overwrite_leaves_the_old_save_alone(bucket, state, objects):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    weft.save(bucket, state)
    before = objects(bucket)
    larger = {"w": np.random.default_rng(1).standard_normal((4096, 1024), np.float32)}
    with pytest.raises(KeyboardInterrupt):
        weft.save(bucket, larger, overwrite=True, progress=interrupt, threads=1)
    assert objects(bucket) == before
    assert_equal(weft.open(bucket).read(), state)


def test_steps_stand_alone_without_a_store(bucket, state, objects):
    weft.save(f"{bucket}/1", state)
    assert weft.save(f"{bucket}/2", state).shared_bytes == 0
    for url in objects(f"{bucket}/1"):
        rewrite(url, lambda _: None)
    assert_equal(weft.open(f"{bucket}/2").read(), state)
    with pytest.raises(weft.UnsupportedError, match="set store_root"):
        weft.save(f"{bucket}/3", state, delta=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip, "is damaged"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: content + b"\0", "longer than"),
        (lambda content: None, "is missing"),
    ],
)
def test_damaged_packs(bucket, state, objects, damage, message):
    weft.save(bucket, {"w": state["w"]})
    rewrite(min(objects(bucket, ".pack")), damage)
    with pytest.raises(weft.CorruptError, match=f"w: .*{message}"):
        weft.open(bucket).verify()
    if message != "longer than":
        with pytest.raises(weft.CorruptError, match=message):
            weft.open(bucket).read()


@pytest.mark.parametrize("suffix", [".part", ".root"])
def test_damaged_manifests(bucket, state, objects, suffix):
    weft.save(bucket, state)
    rewrite(*objects(bucket, suffix), flip)
    with pytest.raises(weft.CorruptError, match="damaged"):
        weft.open(bucket).read()


def save_in_store(rank, root, name, state):
    return weft.save(f"{root}/{name}{rank}", state, store_root=root).shared_bytes


def test_processes_share_a_store(bucket, state, objects, processes):
    assert save_in_store(0, bucket, "first", state) == 0
    packs = objects(bucket, ".pack")
    shared = processes(save_in_store, 2, bucket, "later", state)
    assert shared == [sum(array.nbytes for array in state.values())] * 2
    assert objects(bucket, ".pack") == packs
    assert_equal(weft.open(f"{bucket}/later1").read(), state)


@pytest.mark.parametrize("restart", [False, True])
def test_damage_is_not_inherited(bucket, state, objects, fresh_process, restart):
    weft.save(f"{bucket}/1", state, store_root=bucket)
    for url in objects(bucket, ".pack"):
        rewrite(url, flip)
    if restart:
        fresh_process()
    weft.save(f"{bucket}/2", state, store_root=bucket)
    assert_equal(weft.open(f"{bucket}/2").read(), state)


def test_deltas_outlive_their_base_checkpoint(bucket, state):
    nudged = state | {"w": (state["w"].view(np.uint32) ^ 1).view(np.float32)}
    whole = weft.save(f"{bucket}/1", state, store_root=bucket, delta=True)
    delta = weft.save(f"{bucket}/2", nudged, store_root=bucket, delta=True)
    assert delta.written_bytes < whole.written_bytes / 10
    weft.Store(bucket).remove("1")
    assert_equal(weft.open(f"{bucket}/2").read(), nudged)


def test_collection(bucket, state, objects):
    store = weft.Store(bucket)
    weft.save(f"{bucket}/run/1", {"w": -state["w"]}, store_root=bucket)
    doomed = objects(bucket, ".pack")
    for step in (2, 3):
        weft.save(f"{bucket}/run/{step}", state, store_root=bucket)
    needed = objects(bucket, ".pack").keys() - doomed
    for url in objects(f"{bucket}/run/1") | objects(f"{bucket}/run/2"):
        rewrite(url, lambda _: None)
    assert store.checkpoints() == [f"{bucket}/run/3"]

    waiting = store.gc()
    assert (waiting.packs, waiting.waiting) == (0, 2)
    assert store.gc(grace=0, dry_run=True).packs == len(doomed)
    assert store.gc(grace=0).freed_bytes == sum(doomed.values())
    assert objects(bucket, ".pack").keys() == needed
    assert_equal(weft.open(f"{bucket}/run/3").read(), state)
    assert store.remove("run/3").packs == len(needed)
    assert not objects(bucket, ".pack")


def test_copies_leave_the_store_behind(s3, gs, state, tmp_path):
    weft.save(f"{s3}/1", state, store_root=s3)
    weft.Store(s3).copy("1", f"{gs}/1")
    weft.Store(s3).remove("1")
    weft.Store(gs).copy("1", tmp_path / "1")
    assert_equal(weft.open(tmp_path / "1").read(), state)


def test_small_leaves_share_requests(s3, s3_requests):
    rng = np.random.default_rng(0)
    leaves = [rng.standard_normal(256, np.float32) for _ in range(1000)]
    weft.save(s3, leaves)
    assert len(s3_requests()) <= 6
    assert_equal(weft.open(s3).read(), leaves)
    assert len(s3_requests()) == 3  # The root, the part and the pack.


def test_a_save_lists_neither_the_packs_nor_the_index(s3, state, s3_requests):
    weft.save(f"{s3}/1", state, store_root=s3)
    listed = {line.partition("%2F")[2] for line in s3_requests() if "list-type" in line}
    assert listed == {".weft%2Fids%2F", ".weft%2Frefs%2F", "1%2F"}


def growth_while_saving(rank, url, limit):
    rng = np.random.default_rng(0)
    weft.save(f"{url}/warm", [np.arange(3)])
    # Incompressible, and sized so that each pack runs as far past its end as it can.
    state = [rng.integers(0, 2**32, (1024, 1020), np.uint32) for _ in range(80)]
    me, done = psutil.Process(), threading.Event()
    sizes = [me.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            sizes.append(me.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    weft.save(f"{url}/large", state, memory_limit=limit)
    done.set()
    return max(sizes) - sizes[0]


@pytest.mark.parametrize("limit", [64 * MIB, 128 * MIB])
def test_a_slow_link_does_not_fill_memory(s3, s3_server, processes, monkeypatch, limit):
    port = free_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", address(port))
    with proxy(port, s3_server, latency=0.02, bandwidth=150e6):
        (growth,) = processes(growth_while_saving, 1, s3, limit)
    assert growth <= limit
