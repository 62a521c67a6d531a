"""Paired timing, shared by every benchmark."""

import contextlib
import gc
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

RESULTS = Path(__file__).parent.parent / "build" / "results"
_NEEDS_NO_WARM_UP = 12  # Seconds in a round, beside which first-call costs vanish.
_TOUCHED = 2.5  # Times the state's size.


@contextlib.contextmanager
def scratch():
    """An empty directory, under WEFT_BENCH_DIR if that is set.

    It is removed afterwards, so no later save can share its tiles.
    """
    path = Path(tempfile.mkdtemp(prefix="weft-bench-", dir=os.environ.get("WEFT_BENCH_DIR")))
    try:
        yield path
    finally:
        shutil.rmtree(path)


def accelerator_media():
    """Points `scratch` at tmpfs, then at the disk. Gives each one's name and its cold figures."""
    # Touching memory would add seconds to each timing, on a machine that is paid for by the minute.
    with mock.patch(f"{__name__}._TOUCHED", 0):
        with mock.patch.dict(os.environ, WEFT_BENCH_DIR="/dev/shm"):
            yield "tmpfs", []
        yield "disk", ["cold load"]


@contextlib.contextmanager
def timed(figures, name, memory=0):
    """Puts the block's wall time in `figures[name]`. `memory` is the size of its state.

    A virtual machine hands idle memory back to its host, and the next touch then costs ten times
    what the work does. Touching some first spares every contender that lottery.
    """
    gc.collect()
    np.empty(int(min(_TOUCHED * memory, psutil.virtual_memory().free / 2)), np.uint8)[::4096] = 0
    start = time.perf_counter()
    yield
    figures[name] = time.perf_counter() - start


def _each_fd(path, action):
    for entry in [path, *path.rglob("*")]:
        fd = os.open(entry, os.O_RDONLY)
        action(fd)
        os.close(fd)


def make_durable(path):
    """Syncs every file and directory, so that all contenders are timed to the same point."""
    _each_fd(path, os.fsync)


def drop_cache(path):
    _each_fd(path, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def disk_bytes(path):
    """Hard-linked files count once."""
    files = [entry.stat() for entry in path.rglob("*") if entry.is_file()]
    return sum({status.st_ino: status.st_size for status in files}.values())


def paired(contenders, rounds):
    """Runs each {name: function} once to warm up, then once a round, in a turning order.

    Each function gives a dict of figures. The result is {name: [figures for each round]}.
    """
    names = list(contenders)
    results = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if len(results[name]) < rounds:
                start = time.perf_counter()
                figures = contenders[name]()
                if turn or time.perf_counter() - start > _NEEDS_NO_WARM_UP:
                    results[name].append(figures)
    return results


def median(results, name, figure):
    return statistics.median(figures[figure] for figures in results[name])


def speedup(results, stock, ours, figure):
    """The median, over rounds, of stock's figure divided by ours in the same round."""
    return statistics.median(a[figure] / b[figure] for a, b in zip(results[stock], results[ours]))


def _text(value):
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def announce(row):
    """Gives the row back. A long benchmark shows its figures as it gets them."""
    print(", ".join(f"{key}: {_text(value)}" for key, value in row.items()), flush=True)
    return row


def report(name, rows):
    """Prints a list of dicts as a Markdown table, and keeps it in build/results/<name>.json."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=1))
    table = Table(*rows[0], title=name, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(_text, row.values()))
    Console(width=200, markup=False).print(table)
