"""The folders and files under a store's `.weft/`."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from weft_orbax.core import names, steps, workers
from weft_orbax.core.index import Part
from weft_orbax.core.manifest import StoreEntry
from weft_orbax.core.options import Options
from weft_orbax.errors import NotFoundError, UnsupportedError
from weft_orbax.storage import Folder

HOME = ".weft"
_IDS = "ids"
GRACE = 3600.0
"""Seconds between the two scans that must miss a checkpoint before it counts as deleted."""

# Orbax's clean-up removes any directory of a run that lacks this file.
_KEEP = steps.COMMIT_FILE


class Record(msgspec.Struct, frozen=True):
    """`refs/<writer>.record`: one process of one save.

    It is written once, so if it stands at the commit, it has stood throughout.
    """

    save: names.Id


class Needs(msgspec.Struct, frozen=True):
    """`refs/<writer>.needs`: what a record keeps alive."""

    writing: bool = True
    """While true, the record also keeps every pack that its writer has created."""
    packs: dict[names.PackName, int] = {}
    """Store packs that the checkpoint has no link of its own to, with their sizes."""
    hooks: list[names.PackName] = []
    """The hints that lead to its tiles."""


class Stamp(msgspec.Struct, frozen=True):
    """`refs/<writer>.missing`: when a scan first missed the record's checkpoint."""

    time: float
    files: int
    """How many files the save had then."""


class Marker(msgspec.Struct, frozen=True):
    """`refs/<collection>.marker`: the packs or records that a collection is about to delete."""

    condemned: list[str]


class Tiles(msgspec.Struct, frozen=True):
    """`index/<writer>.tiles`: the whole tiles of one part, for other processes to find."""

    checkpoint: str
    part: Part


def pack_file(pack: str) -> str:
    return f"{pack}.pack"


def stems(files: Sequence[str], suffix: str) -> list[str]:
    """The names, less the suffix, of those files that have it and are ours."""
    pattern = re.compile(rf"((?:[0-9a-f]{{16}}){{1,2}})\.{suffix}")
    return [match[1] for match in map(pattern.fullmatch, files) if match]


@dataclasses.dataclass(frozen=True)
class StoreFolders:
    root: Folder
    id: str

    @property
    def home(self) -> Folder:
        return self.root.child(HOME)

    @property
    def packs(self) -> Folder:
        return self.home.child("packs")

    @property
    def refs(self) -> Folder:
        return self.home.child("refs")

    @property
    def index(self) -> Folder:
        return self.home.child("index")

    def holds(self, folder: Folder) -> bool:
        """Whether `folder` is a place for one of the store's checkpoints."""
        return under(folder, self.root) and not under(folder, self.home)


def under(folder: Folder, top: Folder) -> bool:
    return f"{folder.path}/".startswith(top.path.rstrip("/") + "/")


def _upwards(folder: Folder | None) -> Iterator[Folder]:
    while folder is not None:
        yield folder
        folder = folder.parent()


def _has(folder: Folder, file: str) -> bool:
    # Users are often barred from the folders above their own.
    with contextlib.suppress(PermissionError):
        return folder.child(HOME).stat(file) is not None
    return False


def _having(folders: Iterable[Folder], file: str) -> list[Folder]:
    """Those that have `.weft/<file>`. On a bucket, all are asked at once."""
    asked = list(folders)
    found = workers.request_each(asked[0], lambda f: _has(f, file), asked) if asked else []
    return list(itertools.compress(asked, found))


def existing(root: Folder) -> StoreFolders:
    # The ids have their own folder because listing `.weft/` on a bucket lists every pack too.
    ids = stems(root.child(HOME).child(_IDS).list().files, "id")
    if not ids:
        raise NotFoundError(f"{root.path}: no store here; a save with store_root makes one")
    return StoreFolders(root, min(ids))


def enclosing(folder: Folder) -> StoreFolders | None:
    """The store that `folder` is, or lies in."""
    return next(map(existing, _having(_upwards(folder), _KEEP)), None)


def find(checkpoint: Folder, saved: StoreEntry, options: Options) -> StoreFolders | None:
    """A checkpoint's store: above where it is now, or else where the store was."""
    root = next(iter(_having(_upwards(checkpoint), f"{_IDS}/{saved.id}.id")), None)
    if root is None:
        with contextlib.suppress(ValueError):
            root = options.folder(saved.root)
    return StoreFolders(root, saved.id) if root else None


def prepare(root: Folder, checkpoint: Folder) -> StoreFolders:
    """The store at `root`, made if need be, for a save to `checkpoint`."""
    try:
        store = existing(root)
    except NotFoundError:
        store = None
    others = (f for f in _upwards(checkpoint) if f != root and (not store or under(f, root)))
    for above in _having(others, _KEEP):
        raise UnsupportedError(f"{root.path}: stores don't nest, and {above.path} is one too")
    if store:
        return store
    # Writers that race here each add an id, and all are valid. The id comes last, so a store that
    # has one is complete.
    store = StoreFolders(root, names.new_id())
    store.home.make(like_parent=True)
    store.home.replace(_KEEP, b"A weft_orbax store. Checkpoints under its root may need it.\n")
    for folder in (store.packs, store.refs, store.index, ids := store.home.child(_IDS)):
        folder.make(like_parent=True)
    ids.replace(f"{store.id}.id", b"")
    return store
