"""DCP's `.metadata` file. Trainers look for one to tell that a step is there."""

from weft_orbax.core import names
from weft_orbax.errors import ExistsError, MismatchError, storage_errors
from weft_orbax.storage import Folder

NAME = ".metadata"
# No pickle starts with "#", so the stock reader fails on the first byte.
_START = b"# weft_orbax"
_CONTENT = _START + f": load this with WeftStorageReader. The manifest is {names.ROOT}.\n".encode()


def write(folder: Folder) -> None:
    with storage_errors(f"saving {folder.path}"):
        folder.replace(NAME, _CONTENT)


def is_stock(folder: Folder) -> bool:
    """Whether the folder has a `.metadata` file that isn't ours."""
    with storage_errors(f"reading {folder.path}"):
        try:
            return folder.read(NAME, len(_START)).startswith(b"\x80")  # A pickle's first opcode.
        except (FileNotFoundError, NotADirectoryError):
            return False


def refuse_stock(folder: Folder, advice: str) -> None:
    if is_stock(folder):
        raise ExistsError(f"{folder.path}: a stock DCP checkpoint is here already; {advice}")


def both_error(folder: Folder) -> MismatchError:
    """For a folder with our root and stock's metadata, as when stock DCP has saved over ours."""
    return MismatchError(
        f"{folder.path}: holds both our checkpoint and stock DCP's, and either may be the newer; "
        f"remove {names.ROOT} or {NAME} to load the other"
    )
