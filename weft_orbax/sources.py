"""Opening whatever a path holds. Every adapter reads through here."""

from weft_orbax.core.options import Options
from weft_orbax.core.read import Reader
from weft_orbax.core.source import Source, check_fingerprint
from weft_orbax.storage import PathLike


def open_source(path: PathLike, options: Options) -> Source:
    """Raises NotFoundError if the path holds nothing that we read."""
    source = Reader(options.folder(path), options)
    check_fingerprint(source, options.fingerprint)
    return source
