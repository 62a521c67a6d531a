"""The interface between the core and a place that holds files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

Bytes = bytes | memoryview


class Stat(NamedTuple):
    version: object
    """Changes whenever the content may have: size and modification time, or a generation."""
    size: int | None = None
    modified: float | None = None
    """Seconds on the storage's own clock."""
    links: int = 1


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


class NewFile(Protocol):
    """A file being written. It counts for nothing until `finish` returns."""

    def append(self, chunks: Sequence[Bytes]) -> None:
        """Adds the chunks, which the caller may then reuse."""

    def finish(self) -> Stat:
        """Makes the content durable. Its name is durable after the folder's `sync`."""

    def close(self) -> None:
        """Releases what the file holds, finished or not."""


class Folder(Protocol):
    """A directory or a bucket prefix. Failures are OSErrors, as from `os`."""

    @property
    def path(self) -> str:
        """Absolute and canonical, with no trailing slash."""

    @property
    def remote(self) -> bool:
        """Whether requests cross a network, and hard links are out of the question."""

    def child(self, name: str) -> "Folder": ...

    def parent(self) -> "Folder | None": ...

    def make(self, like_parent: bool = False) -> None:
        """Creates the folder and its parents durably, with the parent's permissions if asked."""

    def prune(self) -> None:
        """Removes the folder if it is empty."""

    def list(self) -> Listing:
        """The names directly inside. Links to folders count as files; a missing folder is empty."""

    def walk(self) -> "Iterator[tuple[Folder, Sequence[str]]]":
        """This folder and each one below it, with its files. Links aren't followed."""

    def stat(self, name: str) -> Stat | None:
        """None if there is no such file."""

    def read(self, name: str, limit: int) -> bytes:
        """The file's content, or its first `limit` bytes."""

    def read_range(self, name: str, offset: int, into: memoryview) -> tuple[Bytes, Stat]:
        """Up to `len(into)` bytes, which may lie in `into`, and the file as it was when read."""

    def create(self, name: str) -> NewFile:
        """Starts a file under a name that has never been used."""

    def replace(self, name: str, content: bytes, durable: bool = True) -> None:
        """Sets the file's content atomically."""

    def link(self, name: str, source: "Folder", source_name: str) -> bool:
        """Makes `name` a hard link to the source. False if that can't be done."""

    def delete(self, name: str) -> None:
        """Removes the file, if it is there."""

    def sync(self) -> None:
        """Makes the names that were created or removed here durable."""
