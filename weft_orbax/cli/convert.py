"""import and export."""

import dataclasses
import decimal
import enum
import re
from typing import Annotated, Any

import typer

from weft_orbax.cli import output, places
from weft_orbax.cli.output import Json, size
from weft_orbax.convert import export_checkpoint, import_checkpoint
from weft_orbax.core.stats import Stats

_SHORT_NAMES = {"bf16": "bfloat16"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}


class Format(enum.StrEnum):
    safetensors = "safetensors"
    orbax = "orbax"


def _dtype(text: str) -> str:
    name = text.strip().lower()
    return _SHORT_NAMES.get(name, name)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise typer.BadParameter(f"{text!r} isn't a size such as 500MB or 2GiB")
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    return int(decimal.Decimal(match[1]) * unit)


def import_(
    source: Annotated[
        str,
        typer.Argument(
            help="A safetensors file, index or directory, or a stock Orbax or DCP checkpoint."
        ),
    ],
    destination: Annotated[str, typer.Argument(help="A new directory.")],
    allow_dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DTYPE", help="Refuse arrays of any other dtype. Repeat it, or use commas."
        ),
    ] = None,
    store_root: Annotated[
        str | None, typer.Option(metavar="ROOT", help="Share tiles with this store.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint at the destination.")
    ] = False,
    allow_pickle: places.AllowPickle = False,
    json: Json = False,
) -> None:
    """Convert safetensors, or a stock Orbax or DCP checkpoint, to a weft checkpoint."""
    allowed = [_dtype(name) for given in allow_dtype or [] for name in given.split(",")]
    with output.progress("Importing") as report:
        stats = import_checkpoint(
            source,
            destination,
            allowed_dtypes=allowed or None,
            allow_pickle=allow_pickle,
            overwrite=overwrite,
            store_root=store_root,
            progress=report,
        )
    stored = f"stored in {size(stats.written_bytes)}"
    shared = f"; {size(stats.shared_bytes)} was in the store already" * bool(stats.shared_bytes)
    _report(
        stats,
        destination,
        f"Imported {size(stats.raw_bytes)} to {destination}, {stored}{shared}",
        json,
    )


def export(
    source: Annotated[str, typer.Argument(help="A checkpoint in any format, a step or a run.")],
    destination: Annotated[str, typer.Argument(help="A directory, or a .safetensors file.")],
    format: Annotated[Format, typer.Option(help="What to write.")] = Format.safetensors,
    select: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this subtree. Names lose it as their prefix."),
    ] = None,
    mapping: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON rules that rename and reshape what is selected."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Cast float arrays, such as to bfloat16.")
    ] = None,
    max_file_size: Annotated[
        int,
        typer.Option(
            parser=_bytes, metavar="SIZE", help="Of each safetensors file in a directory."
        ),
    ] = "5GB",  # type: ignore[assignment]
    allow_pickle: places.AllowPickle = False,
    json: Json = False,
) -> None:
    """Write a checkpoint as safetensors, or for stock Orbax. Nothing is overwritten."""
    from weft_orbax.core.mapping import Mapping

    kind: Any = format.value
    rules = None if mapping is None else Mapping.from_json(mapping)
    item = places.open_item(source, allow_pickle).path
    with output.progress("Exporting") as report:
        stats = export_checkpoint(
            item,
            destination,
            format=kind,
            select=select,
            mapping=rules,
            dtype=dtype and _dtype(dtype),
            max_file_bytes=max_file_size,
            allow_pickle=allow_pickle,
            progress=report,
        )
    _report(stats, destination, f"Exported {size(stats.raw_bytes)} to {destination}", json)


def _report(stats: Stats, destination: str, sentence: str, json: bool) -> None:
    if json:
        output.emit({"path": destination, **dataclasses.asdict(stats)})
    else:
        output.say(sentence)
