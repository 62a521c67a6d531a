"""Running tasks on threads, with the interpreter lock in mind."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from weft_orbax.storage import Folder

T = TypeVar("T")
R = TypeVar("R")

_SMALL_TILE = 32 << 10
_SWITCH_INTERVAL = 5e-5
_REQUESTS_AT_ONCE = 32


def drain(tasks: deque[T], workers: int, work: Callable[[Iterator[T]], None]) -> None:
    """Calls `work` on each of up to `workers` threads, with iterators that share out `tasks`.

    A task is dropped once it is taken, which frees what it holds. The first failure stops the
    rest, and is raised when all have stopped. These are plain threads because an executor refuses
    work once the main thread has ended, and a background save outlives it.
    """
    failures: list[BaseException] = []

    def take() -> Iterator[T]:
        with contextlib.suppress(IndexError):
            while not failures:
                yield tasks.popleft()

    def run() -> None:
        try:
            work(take())
        except BaseException as failure:
            failures.append(failure)

    started = []
    try:
        for _ in range(min(workers, len(tasks)) - 1):
            thread = threading.Thread(target=run, name="weft")
            thread.start()
            started.append(thread)
        if tasks:
            work(take())
    except BaseException as failure:
        failures.append(failure)
    for thread in started:
        thread.join()
    if failures:
        # Whoever keeps the failure keeps these too, through the closures in its traceback.
        tasks.clear()
        del failures[1:]
        raise failures[0]


def request_each(folder: Folder, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`request(item)` for each item, in order. Many are in flight if `folder` is remote."""
    tasks = deque(enumerate(items))
    results: dict[int, R] = {}

    def work(mine: Iterator[tuple[int, T]]) -> None:
        for position, item in mine:
            results[position] = request(item)

    drain(tasks, _REQUESTS_AT_ONCE if folder.remote else 1, work)
    return [results[position] for position in range(len(results))]


def lane(lock: threading.Lock, raw: int, tiles: int) -> contextlib.AbstractContextManager:
    """Takes `lock` for a batch of small tiles.

    Their work is mostly interpreted, and two threads at it only trade the interpreter lock.
    """
    return lock if raw < _SMALL_TILE * tiles else contextlib.nullcontext()


class _QuickSwitching:
    """Shortens the interpreter's switch interval while any save is writing.

    A worker that returns from a native call waits one interval, 5 ms by default, whenever the main
    thread is running Python. A save makes thousands of such calls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._usual = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, _SWITCH_INTERVAL))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                # The interval is kept in whole microseconds, rounded down.
                sys.setswitchinterval(self._usual + 1e-7)


quick_switching = _QuickSwitching()
