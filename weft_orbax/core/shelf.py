"""Where one writer's packs go, and how it takes hold of packs that exist already."""

import secrets
from collections.abc import Mapping

from weft_orbax.core import names, workers
from weft_orbax.core.index import Part
from weft_orbax.core.packs import PackFile
from weft_orbax.core.store import layout, lease
from weft_orbax.core.store.layout import StoreFolders, Tiles
from weft_orbax.storage import Folder


class Shelf:
    """A pack is held by a hard link in the checkpoint or, failing that, by a store's record."""

    def __init__(self, folder: Folder, save: str, store: StoreFolders | None) -> None:
        self.folder = folder
        self.store = store
        self.writer = names.new_id()
        self.held: dict[str, PackFile] = {}
        self._save = save
        self._lease = store and lease.Lease(store, save, self.writer)
        self._home = folder
        if self._lease:
            probe = names.pack_file(save, self.writer * 2)
            if folder.link(probe, self._lease.store.refs, self._lease.record):
                folder.delete(probe)
            else:
                self._home = self._lease.store.packs

    def _file_name(self, pack: str, folder: Folder) -> str:
        return (
            names.pack_file(self._save, pack) if folder == self.folder else layout.pack_file(pack)
        )

    def start(self) -> tuple[str, Folder, str]:
        pack = self.writer + secrets.token_hex(8)
        return pack, self._home, self._file_name(pack, self._home)

    def hold(self, pack: str, file: PackFile) -> None:
        self.held[pack] = file

    def adopt(self, packs: Mapping[str, PackFile]) -> None:
        """Holds those of `packs` that can be held, and are still as this process last saw them."""
        unlinked = {}
        for pack, file in packs.items():
            name = self._file_name(pack, self.folder)
            if not self.folder.link(name, file.folder, file.name) and not (
                self.store and self.folder.link(name, self.store.packs, layout.pack_file(pack))
            ):
                unlinked[pack] = file.size
            elif (stat := self.folder.stat(name)) and stat.version == file.version:
                self.hold(pack, file._replace(folder=self.folder, name=name))
            else:
                self.folder.delete(name)
        if self._lease and unlinked:
            home = self._lease.store.packs
            for pack, stat in self._lease.claim(unlinked).items():
                if stat.version == packs[pack].version:
                    self.held[pack] = packs[pack]._replace(folder=home, name=layout.pack_file(pack))

    def keep(self, part: Part) -> None:
        """Lets go of the packs that the part doesn't need, and syncs the store's names."""
        for pack in self.held.keys() - dict(part.packs).keys():
            if (file := self.held.pop(pack)).folder == self.folder:
                self.folder.delete(file.name)
        # Also for packs that it only claimed: whoever linked those into the store had no need to.
        if self.store and any(file.folder != self.folder for file in self.held.values()):
            self.store.packs.sync()

    def publish(self, tiles: Tiles, hooks: list[str]) -> None:
        """Offers the checkpoint's packs and tiles to the store's other writers."""
        assert self._lease
        needs = {}
        for pack, file in self.held.items():
            if file.folder != self.folder:
                needs[pack] = file.size
            else:
                # Only now, so that a failed save leaves nothing here. Without this link, only
                # sharing suffers.
                self._lease.store.packs.link(layout.pack_file(pack), self.folder, file.name)
        self._lease.close(needs, tiles, hooks)

    def lost(self) -> list[str]:
        """The checkpoint's own packs that someone has removed since they were held."""
        own = [] if self.folder.remote else list(self.held.values())
        stats = workers.request_each(self.folder, lambda file: file.folder.stat(file.name), own)
        return [file.path for file, stat in zip(own, stats) if stat is None]
