"""Changing a manifest so that its checksums still hold."""

import contextlib

from blake3 import blake3
from msgspec import msgpack


def read_body(file):
    return msgpack.decode(file.read_bytes()[12:-32])


def write_body(file, body):
    """Seals the encoded `body` in the file's envelope. For a part, it updates the root too."""
    content = file.read_bytes()[:12] + body
    content += blake3(content).digest()
    file.write_bytes(content)
    if file.suffix == ".part":
        with edited(file.with_name("weft.root")) as root:
            root["parts"][int(file.name.split(".")[1])] = [len(content), content[-32:]]


@contextlib.contextmanager
def edited(file):
    body = read_body(file)
    yield body
    write_body(file, msgpack.encode(body))
