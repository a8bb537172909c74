"""Pictures and clips with their captions, as the user has them."""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from etils import epath

from maxtrain.data.latents.dataset import Skipped
from maxtrain.runtime.paths import is_remote


@dataclass(frozen=True)
class Original:
    name: str
    captions: tuple[str, ...]  # Each makes an example.
    file: epath.Path | bytes

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        file: Any = io.BytesIO(self.file) if isinstance(self.file, bytes) else self.file.open("rb")
        with file:
            yield file

    def digest(self) -> str:
        """Of the file's bytes."""
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[arg-type, call-overload]

    def stamp(self) -> str:
        """Changes whenever the file does, and reads none of it. Empty if there is no such thing."""
        if isinstance(self.file, bytes) or is_remote(self.file):
            return ""
        status = os.stat(self.file)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def with_captions(name: str, captions: Sequence[Any], file: epath.Path | bytes) -> Original | Skipped:
    """Each of `captions` is a cell of a table, and so may be empty, or a list."""
    cells = [one for cell in captions for one in (cell if isinstance(cell, list) else [cell])]
    if others := [cell for cell in cells if not isinstance(cell, str | None)]:
        return Skipped(name, f"its caption is not text, but {others[0]!r:.60}")
    texts = tuple(cell.strip() for cell in cells if cell and cell.strip())
    return Original(name, texts, file) if texts else Skipped(name, "its caption is empty")


def find_column(columns: Sequence[str], wanted: str, key: str = "") -> str:
    """A spreadsheet may have it in capitals. `key` is the one that names it. Raises `ValueError`."""
    if wanted in columns:
        return wanted
    for column in columns:
        if column.lower() == wanted.lower():
            return column
    mend = f". Set {key}" if key else ""
    raise ValueError(f"there is no column {wanted!r}, only {', '.join(map(repr, columns)):.200}{mend}")
