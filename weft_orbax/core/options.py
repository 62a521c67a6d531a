"""The one set of options that every adapter takes."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, Literal

from weft_orbax.errors import UnsupportedError
from weft_orbax.storage import Folder, PathLike, open_folder

MIB = 1 << 20
WORKER_BYTES = 32 * MIB
"""The most that one worker holds: its scratch buffers, zstd's output and a pack being uploaded."""


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """docs/api.md describes each option."""

    store_root: PathLike | None = None
    compression: Literal["zstd", "none"] = "zstd"
    share: bool = True
    delta: bool = False
    fingerprint: str | None = None
    memory_limit: int | None = None
    snapshot_limit: int | None = None
    threads: int | None = None
    timeout: float | None = None
    progress: Callable[[int, int], object] | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(options.keys() - known):
            raise UnsupportedError(f"unknown option {unknown[0]}; the options are {known}")
        return cls(**options)

    def __post_init__(self) -> None:
        self._require("store_root", str | os.PathLike | None, "a path")
        self._require("share", bool, "True or False")
        self._require("delta", bool, "True or False")
        self._require("fingerprint", str | None, "a string")
        self._require("memory_limit", int | None, "a number of bytes, 32 MiB or more", WORKER_BYTES)
        self._require("snapshot_limit", int | None, "a positive number of bytes", 1)
        self._require("threads", int | None, "1 or more", 1)
        self._require("timeout", int | float | None, "a positive number of seconds", 1e-3)
        if self.progress is not None and not callable(self.progress):
            raise UnsupportedError("progress must be a function of (done, total), in bytes")
        if self.compression not in ("zstd", "none"):
            raise UnsupportedError(
                f"compression must be 'zstd' or 'none', not {self.compression!r}"
            )
        if self.delta and not self.share:
            raise UnsupportedError("delta=True shares tiles with earlier steps: drop share=False")
        if self.delta and self.compression == "none":
            raise UnsupportedError("delta=True saves nothing with compression='none'")

    def _require(self, name: str, kinds: Any, wanted: str, least: float | None = None) -> None:
        value = getattr(self, name)
        if not isinstance(value, kinds) or (least and value is not None and not value >= least):
            raise UnsupportedError(f"{name} must be {wanted}, not {value!r}")

    def folder(self, path: PathLike) -> Folder:
        return open_folder(path, self.timeout)

    @property
    def memory(self) -> int:
        return self.memory_limit or min(256 * MIB * _cores(), 4096 * MIB)

    @property
    def staging_bytes(self) -> int:
        """The share of `memory` that a reader may fill with data on its way elsewhere."""
        return self.memory // 4

    @property
    def snapshot_bytes(self) -> int:
        return self.snapshot_limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2

    def workers(self, folder: Folder) -> int:
        """Workers wait for storage as well as compute, so there are more of them than cores."""
        cores = _cores()
        wanted = self.threads or (min(8 * cores, 64) if folder.remote else min(cores + 1, 16))
        return min(wanted, self.memory // WORKER_BYTES)
