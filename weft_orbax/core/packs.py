"""Packs: immutable files of tiles, laid end to end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from weft_orbax.core.index import Stored
from weft_orbax.core.options import MIB
from weft_orbax.errors import CorruptError
from weft_orbax.storage import Bytes, Folder, NewFile, Stat


def pack_size(folder: Folder) -> int:
    """Where to end a pack. One for a bucket is held in memory until it is complete."""
    return 7 * MIB if folder.remote else 32 * MIB


class PackFile(NamedTuple):
    """One copy of a pack, and the version of it that this process wrote or read."""

    folder: Folder
    name: str
    size: int
    version: object = None

    @property
    def path(self) -> str:
        return f"{self.folder.path}/{self.name}"

    def read(self, offset: int, into: memoryview) -> tuple[Bytes, Stat]:
        try:
            content, stat = self.folder.read_range(self.name, offset, into)
        except (FileNotFoundError, IsADirectoryError) as cause:
            raise CorruptError(
                f"{self.path} is missing, or the checkpoint was replaced while it was being read"
            ) from cause
        if stat.size not in (None, self.size):
            raise CorruptError(f"{self.path} has {stat.size} bytes, and should have {self.size}")
        if len(content) < len(into):
            raise CorruptError(f"{self.path} is cut short of its {self.size} bytes")
        return content, stat

    def check_size(self) -> None:
        """Raises unless the pack is there at its full size, even where sizes aren't reported."""
        room = memoryview(bytearray(1))
        _, stat = self.read(max(self.size - 1, 0), room)
        if stat.size is None and self.folder.read_range(self.name, self.size, room)[0]:
            raise CorruptError(f"{self.path} is longer than its {self.size} bytes")


class PackWriter:
    """One worker's open pack."""

    def __init__(
        self,
        start: Callable[[], tuple[str, Folder, str]],
        finished: Callable[[str, PackFile], None],
    ) -> None:
        """`start` gives a new pack's name, folder and file name."""
        self._start = start
        self._finished = finished
        self._file: NewFile | None = None

    def append(self, tiles: Sequence[tuple[bytes, list[Bytes], Stored | None]]) -> list[Stored]:
        """Writes (id, stored chunks, base) triples in one call."""
        if self._file is None:
            self._pack, self._folder, self._name = self._start()
            self._file, self._size = self._folder.create(self._name), 0
        places, everything = [], []
        for id_, chunks, base in tiles:
            length = sum(map(len, chunks))
            places.append(Stored(id_, self._pack, self._size, length, base))
            everything += chunks
            self._size += length
        self._file.append(everything)
        if self._size >= pack_size(self._folder):
            self.finish()
        return places

    def finish(self) -> None:
        if self._file is not None:
            version = self._file.finish().version
            self.close()
            self._finished(self._pack, PackFile(self._folder, self._name, self._size, version))

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
