"""Steps that stock Orbax wrote, so that a run under way can resume."""

from typing import Any

import orbax.checkpoint as ocp

from weft_orbax.core import names, outline
from weft_orbax.core.options import Options
from weft_orbax.errors import MismatchError, storage_errors
from weft_orbax.storage import PathLike

_STOCK_FILES = {outline.FILE, "checkpoint", "manifest.ocdbt"}


def is_stock(directory: PathLike, options: Options) -> bool:
    """Whether the directory holds stock Orbax's tree, and none of our files."""
    folder = options.folder(directory)
    with storage_errors(f"reading {folder.path}"):
        files = folder.list().files
    ours = any(file == names.ROOT or names.save_of(file) for file in files)
    return not ours and not _STOCK_FILES.isdisjoint(files)


def refuse_fingerprint(directory: PathLike, options: Options) -> None:
    if options.fingerprint is not None:
        raise MismatchError(
            f"{directory}: written by stock Orbax, so it has no fingerprint to compare with "
            f"{options.fingerprint!r}; restore it without the fingerprint option"
        )


def handler_for(args: Any, hosts: Any) -> Any:
    if isinstance(args, ocp.args.ArrayRestore):
        return ocp.ArrayCheckpointHandler()
    if isinstance(args, ocp.args.StandardRestore):
        return ocp.StandardCheckpointHandler(multiprocessing_options=hosts)
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=hosts)
