"""What the writer and the reader share: a path, which DCP calls the checkpoint's id."""

from weft_orbax.errors import UnsupportedError
from weft_orbax.storage import PathLike, open_folder


class Addressed:
    path: PathLike | None

    @property
    def checkpoint_id(self) -> PathLike | None:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        try:
            open_folder(checkpoint_id)
        except UnsupportedError:
            return False
        return True

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self.path = checkpoint_id or self.path
