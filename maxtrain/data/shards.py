"""What every kind of data is reduced to: shards, which are cut into blocks, which hold records."""

import abc
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from absl import logging
from etils import epath

from maxtrain.errors import DataError

# Saved positions count in blocks, so another size needs another position version.
BLOCK_BYTES = 256 << 10
MAX_RECORD_BYTES = 64 << 20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it into smaller ones"

Document = str | np.ndarray  # Text, or token ids.


class Record(NamedTuple):
    """One row, not yet parsed. Reading its block from `offset` gives it first."""

    offset: int
    size: int
    content: Any


class Shard(abc.ABC):
    """A file, or the like, whose blocks can be read in any order."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        # A power of two, so that mending a line all but never changes it.
        self.blocks = 1 << (max(size - 1, 0) // BLOCK_BYTES).bit_length()

    @abc.abstractmethod
    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        """The block's records, leaving out those before `offset`."""

    def parse(self, content: Any) -> Mapping[str, Any] | Document:
        """A record's columns, or its document if the format has no columns. Raises `ValueError`."""
        return content

    def locate(self, offset: int) -> str:
        return f"{self.name}, row {offset + 1}"

    def damage(self, offset: int, problem: object) -> DataError:
        return DataError(f"{self.locate(offset)}: {problem}")

    def span(self, block: int, offset: int, total: int) -> range:
        """The block's even share of `total` bytes or rows, from `offset` on if reading has begun."""
        return range(offset or total * block // self.blocks, total * (block + 1) // self.blocks)


class File(Shard):
    """A shard on disk or in an object store."""

    def __init__(self, path: epath.Path) -> None:
        super().__init__(str(path), path.stat().length)
        self.path = path

    def open(self) -> IO[bytes]:
        file: Any = self.path.open("rb")
        if hasattr(file, "cache"):  # An object store would fetch megabytes ahead for each block.
            file.cache.blocksize = min(file.cache.blocksize, 2 * BLOCK_BYTES)
        return file


class InMemory(Shard):
    """Documents that are at hand."""

    def __init__(self, name: str, documents: Sequence[Document]) -> None:
        super().__init__(name, sum(map(len, documents)))
        self._documents = documents

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        for index in self.span(block, offset, len(self._documents)):
            yield Record(index, len(self._documents[index]), self._documents[index])


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Names the culprit in whatever a file system, decompressor or format library raises."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DataError):
            raise
        problem = f"{name} is truncated" if isinstance(error, EOFError) else f"Cannot read {name}"
        raise DataError(f"{problem}: {error}") from error


@functools.cache
def warn_once(message: str) -> None:
    """The data is opened again for every evaluation."""
    logging.warning("%s", message)


def size_of(value: Any) -> int:
    """Roughly the bytes in a column's value."""
    if isinstance(value, str | bytes):
        return len(value)
    return 4 * len(value) if isinstance(value, list | np.ndarray) else 1


def choose_column(wanted: str, found: Sequence[str]) -> str:
    """The column to read. `tokens` stands in for the default, `text`."""
    if wanted in found:
        return wanted
    if wanted == "text" and "tokens" in found:
        return "tokens"
    raise ValueError(
        f"there is no column {wanted!r}, only {sorted(found)}; "
        "name the right one with train_data_columns or eval_data_columns"
    )


def to_document(row: Any, column: str, vocab_size: int) -> Document:
    """The text or the token ids of a parsed record. Raises `ValueError`."""
    value = row[choose_column(column, list(row))] if isinstance(row, Mapping) else row
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return value
    ids = np.asarray(value)
    if ids.dtype.kind == "f" and np.isfinite(ids).all() and not (ids % 1).any():
        ids = ids.astype(np.int64)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"expected text or a list of token ids, found {value!r:.60}")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        mend = f"; these ids need a vocab_size of at least {int(ids.max()) + 1}" if ids.min() >= 0 else ""
        raise ValueError(f"token id {outside[0]} is outside the vocabulary (vocab_size={vocab_size}){mend}")
    return ids.astype(np.int32)
