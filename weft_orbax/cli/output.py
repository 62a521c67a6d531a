"""All that the commands print. Text is escaped here, and is never read as markup."""

import contextlib
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from weft_orbax.errors import printable

FAULT = 1
MISUSE = 2

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Cell = str | tuple[str, str]
"""Text, or text and its style."""


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    table([[(text, style)]], stderr=stderr)


def note(text: str) -> None:
    say(text, "dim", stderr=True)


def complain(error: Exception) -> None:
    for line in f"error: {error}".split("\n"):
        say(line, "red", stderr=True)


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", "yellow", stderr=True)


def table(rows: Sequence[Sequence[Cell]], right: Sequence[int] = (), stderr: bool = False) -> None:
    """Aligned columns, with those in `right` flush right.

    Not a rich Table, which takes a millisecond a row and cuts long names short.
    """
    encoding = (sys.stderr if stderr else sys.stdout).encoding or "utf-8"

    def prepared(cell: Cell) -> tuple[str, str]:
        text, style = (cell, "") if isinstance(cell, str) else cell
        return printable(text).encode(encoding, "backslashreplace").decode(encoding), style

    cells = [[prepared(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        for column, (text, _) in enumerate(row):
            widths[column] = max(widths.get(column, 0), cell_len(text))
    segments = []
    for row in cells:
        gap = ""
        for column, (text, style) in enumerate(row):
            padding = " " * (widths[column] - cell_len(text))
            before, after = (padding, "") if column in right else ("", padding)
            gap += before
            if text:
                segments += [Segment(gap), Segment(text, Style.parse(style or "none"))]
                gap = ""
            gap += after + "  " * bool(widths[column])
        segments.append(Segment.line())
    console(stderr).print(Segments(segments), end="")


def heading(*names: str) -> list[Cell]:
    return [(name, "bold") for name in names]


def emit(document: Any) -> None:
    print(json.dumps(_plain(document), indent=2), flush=True)


def _plain(value: Any) -> Any:
    """Strict JSON: whatever it has no form for, NaN and infinity included, becomes text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, str | None) or (isinstance(value, int) and value.bit_length() < 1024):
        return value
    return brief(value)


def brief(value: Any, most: int = 60) -> str:
    try:
        text = " ".join(repr(value).split("\n"))
    except ValueError:  # Python won't spell out an integer of thousands of digits.
        text = f"<{type(value).__name__}>"
    return text if len(text) <= most else f"{text[: most - 3]}..."


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.95 or unit == "PB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, if that is a terminal. Gives the callback that moves it."""
    from rich import progress as bars

    errors = console(stderr=True)
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not errors.is_terminal,
    ) as display:
        task = display.add_task(printable(doing)[-40:], total=None)
        yield lambda done, total: display.update(task, completed=done, total=total)
