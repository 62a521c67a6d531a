import errno
import os

import numpy as np
import pytest

import weft_orbax as weft
from tests.fixtures.servers import BUCKET, address, port_of
from weft_orbax.storage import open_folder

STATE = {"w": np.arange(10)}


def failures(url, **options):
    """The errno and message of a save, and of an open."""
    found = []
    for attempt in (lambda: weft.save(url, STATE, **options), lambda: weft.open(url, **options)):
        with pytest.raises(weft.StorageError) as caught:
            attempt()
        assert url in str(caught.value)
        assert "source locations" not in str(caught.value)
        found.append((caught.value.errno, str(caught.value)))
    return found


def failures_with(rank, url, variables, options):
    os.environ.update(variables)
    return failures(url, **options)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_dead_endpoint(scheme, dead_port, processes):
    variables = dict.fromkeys(
        ["AWS_ENDPOINT_URL", "TENSORSTORE_GCS_HTTP_URL"], address(port_of(dead_port))
    )
    (found,) = processes(failures_with, 1, f"{scheme}://{BUCKET}/run", variables, {"timeout": 3})
    for code, message in found:
        assert code == errno.ETIMEDOUT
        assert "connect to" in message


def test_an_endpoint_that_never_answers(dead_port, monkeypatch):
    dead_port.listen()
    endpoint = address(port_of(dead_port))
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    for _, message in failures(f"s3://{BUCKET}/run", timeout=0.3):
        assert f"through {endpoint}: no answer in 0.3 s" in message
    with pytest.raises(TimeoutError):
        open_folder(f"s3://{BUCKET}", 0.1).list()


def refuse_everything(rank, url, variables):
    os.environ.update(variables)
    folder = open_folder(url)
    for attempt in [
        folder.list,
        lambda: list(folder.walk()),
        lambda: folder.stat("file"),
        lambda: folder.read_range("file", 0, memoryview(bytearray(1))),
        lambda: folder.replace("file", b""),
        lambda: folder.create("file").finish(),
        lambda: folder.delete("file"),
    ]:
        with pytest.raises(PermissionError):
            attempt()


def test_a_wrong_secret(s3, processes):
    processes(refuse_everything, 1, s3, {"AWS_SECRET_ACCESS_KEY": "mistyped"})
    (found,) = processes(failures_with, 1, s3, {"AWS_SECRET_ACCESS_KEY": "mistyped"}, {})
    for code, message in found:
        assert code == errno.EACCES
        assert "Permission denied" in message
        assert "mistyped" not in message


def test_a_denied_bucket(gs_server):
    assert [code for code, _ in failures("gs://denied/run")] == [errno.EACCES] * 2
    refuse_everything(0, "gs://denied/run", {})


def test_a_listing_that_is_refused_midway(gs):
    folder = open_folder(f"{gs}/expiring")
    for number in range(101):
        folder.replace(str(number), b"")
    with pytest.raises(PermissionError, match="the listing got HTTP status 401"):
        folder.list()


def test_a_missing_bucket(bucket):
    url = bucket.replace(BUCKET, "mistyped")
    with pytest.raises(weft.StorageError, match="bucket does not exist"):
        weft.save(url, STATE)
    # On GCS, TensorStore reports a missing bucket only to a write.
    cause = "no checkpoint here" if url.startswith("gs:") else "bucket does not exist"
    with pytest.raises(weft.WeftError, match=f"{url}: .*{cause}"):
        weft.open(url)


def test_a_broken_aws_configuration(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("aws_secret_access_key = hidden")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for _, message in failures(f"s3://{BUCKET}/run"):
        assert f"can't be parsed: '{tmp_path}/config'" in message
        assert "hidden" not in message


def open_after_fork(rank, url):
    weft.save(url, STATE)
    reading, writing = os.pipe()
    if not os.fork():
        try:
            weft.open(url)
        except weft.StorageError as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    return os.read(reading, 4096).decode()


def test_a_forked_child_gets_an_error(s3, processes):
    assert "use the 'spawn' start method" in processes(open_after_fork, 1, s3)[0]
