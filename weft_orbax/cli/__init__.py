"""The `weft-orbax` command. docs/cli.md describes it."""

import logging
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from weft_orbax.cli import compare, convert, manage, output, show, verify
from weft_orbax.errors import CorruptError, WeftError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 fine, 1 damaged or different, 2 misuse or a request that failed.",
)
app.command("ls")(manage.ls)
app.command("show")(show.show)
app.command("verify")(verify.verify)
app.command("diff")(compare.diff)
app.command("du")(manage.du)
app.command("cp")(manage.cp)
app.command("rm")(manage.rm)
app.command("gc")(manage.gc)
app.command("import")(convert.import_)
app.command("export")(convert.export)


def _print_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata

        print("weft-orbax", importlib.metadata.version("weft-orbax"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Look into, check, tidy and convert checkpoints. Paths may be local, gs:// or s3://."""


def main(arguments: Sequence[str] | None = None) -> None:
    # As an exception, so that a terminated copy or conversion still cleans up after itself.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    log, warnings = logging.getLogger("weft_orbax"), output.Warnings(logging.WARNING)
    log.addHandler(warnings)
    try:
        app(arguments, prog_name="weft-orbax")
    except (WeftError, OSError) as error:
        output.complain(error)
        sys.exit(output.FAULT if isinstance(error, CorruptError) else output.MISUSE)
    finally:
        log.removeHandler(warnings)
        signal.signal(signal.SIGTERM, usual)
