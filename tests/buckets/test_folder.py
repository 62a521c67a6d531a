import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from etils import epath

import weft_orbax as weft
from weft_orbax.core import workers
from weft_orbax.storage import aws, open_folder


@pytest.fixture
def folder(bucket):
    return open_folder(bucket)


def test_a_file_appears_when_it_is_finished(folder):
    reused = bytearray(b"abc")
    with contextlib.closing(folder.create("file")) as file:
        file.append([memoryview(reused), b"-"])
        reused[:] = b"xyz"
        file.append([memoryview(reused)])
        assert folder.stat("file") is None
        written = file.finish()
    assert folder.read("file", 100) == b"abc-xyz"
    assert folder.read("file", 3) == b"abc"
    assert folder.stat("file") == written == folder.read_range("file", 1, memoryview(reused))[1]


def test_replacing_changes_the_version(folder):
    folder.replace("file", b"one")
    before = folder.stat("file")
    folder.replace("file", b"two")
    assert folder.stat("file").version != before.version


@pytest.mark.parametrize("content", [b"", b"0123456789"])
def test_ranges_are_cut_at_the_end(folder, content):
    folder.replace("file", content)
    for offset, length in [(0, 10), (2, 3), (0, 11), (9, 5), (10, 1), (50, 1), (3, 0), (50, 0)]:
        found, stat = folder.read_range("file", offset, memoryview(bytearray(length)))
        assert (found, stat) == (content[offset : offset + length], folder.stat("file"))


def test_missing_files(folder):
    folder.replace("gone", b"x")
    folder.delete("gone")
    folder.delete("gone")
    assert folder.stat("gone") is None
    assert folder.list() == ([], [])
    with pytest.raises(FileNotFoundError, match=f"{folder.path}/gone"):
        folder.read("gone", 1)
    with pytest.raises(FileNotFoundError):
        folder.read_range("gone", 0, memoryview(bytearray(1)))


def test_listings_match_a_local_folder(bucket, tmp_path):
    def seen(top):
        for path in ["a/x", "a/b/y", "a/b/z", "a/c/d/e/w", "a/é +%&=#?/s p", "ab/other", "a.txt"]:
            above, _, name = path.rpartition("/")
            folder = open_folder(f"{top}/{above}")
            folder.make()
            folder.replace(name, b"")
        folder = open_folder(f"{top}/a")
        walked = {below.path[len(top) :]: sorted(files) for below, files in folder.walk()}
        return [sorted(names) for names in folder.list()], walked

    assert seen(bucket) == seen(str(tmp_path.resolve()))


def test_long_listings(folder):
    names = [f"{number:04}" for number in range(1010)]
    workers.request_each(folder, lambda name: folder.replace(name, b""), names)
    assert sorted(folder.list().files) == names


def test_the_top_of_a_bucket(folder):
    folder.replace("file", b"")
    assert folder.path.rpartition("/")[2] in folder.parent().list().folders
    assert folder.parent().parent() is None


def test_folder_markers_are_not_files(folder):
    for marker in ("", "empty/"):
        folder.replace(marker, b"")
    assert folder.list() == ([], ["empty"])
    assert list(folder.walk()) == [(folder, []), (folder.child("empty"), [])]


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_spellings_of_one_path_are_equal(scheme):
    url = f"{scheme}://bucket/run/1"
    spellings = [f"{url}/", f"{scheme}://bucket//run/./2/../1", epath.Path(url)]
    folders = {open_folder(spelling, timeout=n + 1) for n, spelling in enumerate(spellings)}
    folders.add(open_folder(f"{scheme}://bucket").child("run").child("1"))
    folders.add(pickle.loads(pickle.dumps(open_folder(os.fspath(epath.Path(url))))))
    assert [folder.path for folder in folders] == [url]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("az://bucket/run", "only local paths, gs:// and s3://"),
        (epath.Path("hf://bucket/run"), "only local paths, gs:// and s3://"),
        (Path("gs://bucket/run"), "lost a slash"),
        ("s3://", "can't be the name of a bucket"),
        ("s3://user:word@bucket/run", "can't be the name of a bucket"),
    ],
)
def test_unsupported_paths(path, message):
    with pytest.raises(weft.UnsupportedError, match=message):
        weft.open(path)


def test_local_paths_need_no_tensorstore(tmp_path):
    code = "import sys, weft_orbax as w; w.save(sys.argv[1], [1]); print([*sys.modules])"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert "tensorstore" not in modules


_CONFIG = """
[default]
region = eu-west-1
[profile lab]
endpoint_url = http://127.0.0.1:1/
[profile split]
endpoint_url = http://127.0.0.1:1
region = moon-1
services = ours
[services ours]
s3 =
  endpoint_url = http://127.0.0.1:2
"""


@pytest.mark.parametrize(
    ("variables", "port", "region"),
    [
        ({}, None, None),
        ({"REGION": "us-gov-west-1"}, None, "us-gov-west-1"),
        ({"PROFILE": "lab"}, 1, "us-east-1"),
        ({"PROFILE": "split"}, 2, "moon-1"),
        ({"PROFILE": "split", "ENDPOINT_URL": "http://127.0.0.1:3", "DEFAULT_REGION": "a"}, 3, "a"),
        ({"ENDPOINT_URL": "unused", "ENDPOINT_URL_S3": "http://127.0.0.1:4"}, 4, "eu-west-1"),
    ],
)
def test_aws_settings(variables, port, region, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(_CONFIG)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    for name, value in (variables | {"CONFIG_FILE": str(tmp_path / "config")}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    found = aws.destination()
    assert found.get("endpoint") == (port and f"http://127.0.0.1:{port}")
    assert found.get("aws_region") == region
