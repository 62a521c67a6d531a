"""Statistics and progress of one save or restore."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator


@dataclasses.dataclass
class Stats:
    """What this process did in one operation."""

    raw_bytes: int = 0
    """Array bytes saved or decoded, before compression."""
    written_bytes: int = 0
    read_bytes: int = 0
    shared_bytes: int = 0
    """The part of `raw_bytes` that an earlier checkpoint already held."""
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """Wall time for each phase."""


class Meter:
    """Collects `stats` from any thread, and reports progress."""

    def __init__(self, progress: Callable[[int, int], object] | None = None) -> None:
        self.stats = Stats()
        self._progress = progress
        self._total = 0
        self._lock = threading.Lock()

    def expect(self, raw: int) -> None:
        with self._lock:
            self._total += raw

    def count(self, raw: int = 0, written: int = 0, read: int = 0, shared: int = 0) -> None:
        # The callback runs under the lock: it sees rising numbers and needs no lock of its own.
        with self._lock:
            self.stats.raw_bytes += raw
            self.stats.written_bytes += written
            self.stats.read_bytes += read
            self.stats.shared_bytes += shared
            if raw and self._progress:
                self._progress(self.stats.raw_bytes, max(self._total, self.stats.raw_bytes))

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = self.stats.seconds
            seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
