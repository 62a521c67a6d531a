"""Folders on a local or mounted file system."""

import contextlib
import dataclasses
import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from weft_orbax.storage.folder import Bytes, Folder, Listing, Stat

T = TypeVar("T")

_MOST_CHUNKS = 1024  # IOV_MAX
_WRITE_BACK = 1 << 20
_NO_DIRECTORY_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.EROFS}


def _describe(status: os.stat_result) -> Stat:
    version = (status.st_size, status.st_mtime_ns)
    return Stat(version, status.st_size, status.st_mtime, status.st_nlink)


def _unstale(attempt: Callable[[], T]) -> T:
    """NFS reports ESTALE for a handle that another client replaced; a new look-up mends it."""
    for _ in range(3):
        try:
            return attempt()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return attempt()


class LocalFile:
    def __init__(self, path: str) -> None:
        # No O_EXCL: names are random, and a retransmitted NFS create would fail on its own file.
        self._fd = _unstale(lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        self._path = path
        self._size = self._flushed = 0

    def append(self, chunks: Sequence[Bytes]) -> None:
        for start in range(0, len(chunks), _MOST_CHUNKS):
            batch = chunks[start : start + _MOST_CHUNKS]
            done = os.writev(self._fd, batch)
            self._size += done
            if done < sum(map(len, batch)):
                self.append([b"".join(batch)[done:]])
        if self._size - self._flushed >= _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # On dirty pages this starts the write-back, so that little is left for the sync.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._fd, self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self._size

    def finish(self) -> Stat:
        os.fsync(self._fd)
        self.close()
        # A network mount settles the modification time on close.
        return _describe(_unstale(lambda: os.stat(self._path)))

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


@dataclasses.dataclass(frozen=True)
class LocalFolder:
    path: str
    remote = False

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self._at(name))

    def parent(self) -> "LocalFolder | None":
        above = os.path.dirname(self.path)
        return None if above == self.path else LocalFolder(above)

    def make(self, like_parent: bool = False) -> None:
        parent = self.parent()
        if parent is None:
            return
        if not os.path.isdir(parent.path):
            parent.make()
        _unstale(lambda: os.makedirs(self.path, exist_ok=True))
        if like_parent:
            model = _unstale(lambda: os.stat(parent.path))
            mode = stat.S_IMODE(model.st_mode) & ~stat.S_ISVTX
            # Either may be refused: another user made it first, or the mount fixes modes.
            with contextlib.suppress(OSError):
                os.chown(self.path, -1, model.st_gid)
            with contextlib.suppress(OSError):
                os.chmod(self.path, mode | stat.S_ISGID if mode & stat.S_IWGRP else mode)
        # Even if it was there: whoever made it may not have synced it.
        parent.sync()

    def rename(self, to: Folder) -> None:
        """Moves the folder, durably, to an unused or empty place beside it."""
        os.rename(self.path, to.path)
        LocalFolder(os.path.dirname(to.path)).sync()

    def prune(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def list(self) -> Listing:
        def attempt() -> Listing:
            listing = Listing([], [])
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(self.path) as entries,
            ):
                for entry in entries:
                    is_folder = entry.is_dir(follow_symlinks=False)
                    (listing.folders if is_folder else listing.files).append(entry.name)
            return listing

        return _unstale(attempt)

    def walk(self) -> Iterator[tuple[Folder, Sequence[str]]]:
        pending = [self]
        while pending:
            folder = pending.pop()
            files, folders = folder.list()
            yield folder, files
            pending.extend(map(folder.child, folders))

    def stat(self, name: str) -> Stat | None:
        try:
            return _describe(_unstale(lambda: os.stat(self._at(name))))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _opened(self, name: str, use: Callable[[int, os.stat_result], T]) -> T:
        def attempt() -> T:
            # O_NONBLOCK keeps a pipe in a file's place from hanging the open.
            fd = os.open(self._at(name), os.O_RDONLY | os.O_NONBLOCK)
            try:
                return use(fd, os.fstat(fd))
            finally:
                os.close(fd)

        return _unstale(attempt)

    def read(self, name: str, limit: int) -> bytes:
        def use(fd: int, status: os.stat_result) -> bytes:
            with open(fd, "rb", closefd=False) as file:
                return file.read(min(limit, status.st_size))

        return self._opened(name, use)

    def read_range(self, name: str, offset: int, into: memoryview) -> tuple[Bytes, Stat]:
        def use(fd: int, status: os.stat_result) -> tuple[Bytes, Stat]:
            done = 0
            while done < len(into) and (count := os.preadv(fd, [into[done:]], offset + done)):
                done += count
            return into[:done], _describe(status)

        return self._opened(name, use)

    def create(self, name: str) -> LocalFile:
        return LocalFile(self._at(name))

    def replace(self, name: str, content: bytes, durable: bool = True) -> None:
        temporary = f"{name}.{secrets.token_hex(8)}.tmp"
        try:
            with contextlib.closing(self.create(temporary)) as file:
                file.append([content])
                if durable:
                    file.finish()
            try:
                _unstale(lambda: os.replace(self._at(temporary), self._at(name)))
            except FileNotFoundError:
                # A retransmitted NFS rename fails on its own success.
                if not self.stat(name) or self.read(name, len(content) + 1) != content:
                    raise
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(temporary)
            raise
        if durable:
            self.sync()

    def link(self, name: str, source: Folder, source_name: str) -> bool:
        if source.remote:
            return False
        original = os.path.join(source.path, source_name)
        try:
            os.link(original, self._at(name))
        except OSError:
            # The link may be there all the same: NFS can report its own retransmission.
            with contextlib.suppress(OSError):
                return os.path.samefile(original, self._at(name))
            return False
        return True

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _unstale(lambda: os.unlink(self._at(name)))

    def sync(self) -> None:
        try:
            self._opened(".", lambda fd, _: os.fsync(fd))
        except OSError as error:
            if error.errno not in _NO_DIRECTORY_SYNC:
                raise
