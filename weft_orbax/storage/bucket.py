"""Folders in gs:// and s3:// buckets. A folder is a prefix, so it is never made or synced."""

import dataclasses
import errno
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from weft_orbax.errors import UnsupportedError
from weft_orbax.storage import client
from weft_orbax.storage.folder import Bytes, Folder, Listing, Stat

DEFAULT_TIMEOUT = 60.0

_LONGEST_TIMEOUT = 1e6
# glibc maps a block this large straight from the kernel. Untouched pages then cost nothing, and
# the rest go back when it is freed, where a growing buffer would litter each thread's heap.
_ROOM = 33 << 20
_BUCKET_NAME = re.compile(r"[A-Za-z0-9][\w.-]+[A-Za-z0-9]", re.ASCII)


def open_bucket(url: str, timeout: float | None) -> "BucketFolder":
    scheme, _, bucket, key = f"{url}/".split("/", 3)
    if not _BUCKET_NAME.fullmatch(bucket):
        raise UnsupportedError(f"{url}: {bucket!r} can't be the name of a bucket")
    path = f"{scheme}//{bucket}{posixpath.normpath('/' + key.lstrip('/'))}".rstrip("/")
    return BucketFolder(path, min(timeout or DEFAULT_TIMEOUT, _LONGEST_TIMEOUT))


class BucketFile:
    """Gathered in memory and sent in one request, since a KvStore has no multipart upload."""

    def __init__(self, folder: "BucketFolder", name: str) -> None:
        self._folder = folder
        self._name = name
        self._content = io.BytesIO(bytes(_ROOM))

    def append(self, chunks: Sequence[Bytes]) -> None:
        self._content.writelines(chunks)

    def finish(self) -> Stat:
        def start(kvstore: Any, key: str) -> Any:
            # TensorStore takes a copy, so ours is freed before the wait.
            with self._content:
                self._content.truncate()
                return kvstore.write(key, self._content.getvalue())

        return Stat(self._folder.request(self._name, start).generation)

    def close(self) -> None:
        self._content.close()


@dataclasses.dataclass(frozen=True)
class BucketFolder:
    path: str
    timeout: float = dataclasses.field(compare=False)
    remote = True

    def request(self, name: str, start: Callable[[Any, str], Any]) -> Any:
        return client.request(f"{self.path}/{name}", self.timeout, start)

    def child(self, name: str) -> "BucketFolder":
        return BucketFolder(f"{self.path}/{name}", self.timeout)

    def parent(self) -> "BucketFolder | None":
        above = self.path.rpartition("/")[0]
        return None if above.endswith(":/") else BucketFolder(above, self.timeout)

    def make(self, like_parent: bool = False) -> None:
        pass

    def prune(self) -> None:
        pass

    def sync(self) -> None:
        pass

    def link(self, name: str, source: Folder, source_name: str) -> bool:
        return False

    def list(self) -> Listing:
        parts = [key.partition("/") for key in client.keys_below(self.path, self.timeout)]
        files = [name for name, slash, _ in parts if name and not slash]
        return Listing(files, sorted({name for name, slash, _ in parts if name and slash}))

    def walk(self) -> Iterator[tuple[Folder, Sequence[str]]]:
        files: dict[str, list[str]] = {"": []}
        for key in client.keys_below(self.path, self.timeout):
            folder, _, name = key.rpartition("/")
            above = folder
            while above not in files:
                files[above] = []
                above = above.rpartition("/")[0]
            if name:  # Other tools mark a folder with an object whose name ends in a slash.
                files[folder].append(name)
        for folder in sorted(files):
            yield self.child(folder) if folder else self, files[folder]

    def _get(self, name: str, span: slice | None = None) -> tuple[bytes, Stat]:
        found = self.request(name, lambda kvstore, key: kvstore.read(key, byte_range=span))
        if found.state != "value":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self.path}/{name}")
        return found.value, Stat(found.stamp.generation)

    def stat(self, name: str) -> Stat | None:
        try:
            return self._get(name, slice(0, 0))[1]
        except FileNotFoundError:
            return None

    def read(self, name: str, limit: int) -> bytes:
        # A KvStore refuses a range that passes the end, so asking for one would cost every small
        # file a second request.
        return self._get(name)[0][:limit]

    def read_range(self, name: str, offset: int, into: memoryview) -> tuple[Bytes, Stat]:
        # If the file ends inside the range we take what is left, and if before it, nothing.
        for span in (slice(offset, offset + len(into)), slice(offset, None)):
            try:
                content, stat = self._get(name, span)
            except OSError as error:
                if error.errno != errno.ERANGE:
                    raise
            else:
                return content[: len(into)], stat
        return self._get(name, slice(0, 0))

    def create(self, name: str) -> BucketFile:
        return BucketFile(self, name)

    def replace(self, name: str, content: bytes, durable: bool = True) -> None:
        self.request(name, lambda kvstore, key: kvstore.write(key, content))

    def delete(self, name: str) -> None:
        self.request(name, lambda kvstore, key: kvstore.write(key, None))
