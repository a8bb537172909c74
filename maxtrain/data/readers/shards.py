"""What every kind of data is reduced to: shards, which are cut into blocks, which hold records."""

import abc
import codecs
import contextlib
import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import IO, Any, NamedTuple

import numpy as np
from absl import logging
from etils import epath

from maxtrain.errors import DataError

# Saved positions count in blocks, so another size needs another position version.
BLOCK_BYTES = 256 << 10
MAX_RECORD_BYTES = 64 << 20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it into smaller ones"
_MAX_POINTER_BYTES = 1024
_LFS_POINTER = re.compile(rb"version https?://\S+\s+(ext-.*\s+)*oid sha256:")
_ANNEX_POINTER = re.compile(rb"\S*annex/objects/\S*--\S+\s*")
_PROBE_BYTES = 16 << 10
_MAX_PROBES = 32
_DICT_BYTES = 200
_NUMBER_BYTES = 32

Document = str | np.ndarray  # Text, or token ids.
# Given the names of a table's columns, says which of them to read. Raises `ValueError`.
ColumnChoice = Callable[[Sequence[str]], Sequence[str]]


class Record(NamedTuple):
    """One record, not yet parsed.

    Reading its block from `offset` gives it first. Saved positions hold such offsets, and the sizes decide
    where the shuffle's windows end. So a reader that changes either changes the order of stored runs.
    """

    offset: int
    size: int
    content: Any


class BareDocument(dict[str, Any]):
    """A record of data that has no columns, such as a `.txt` file. Its one value is under `text`."""


class ArrowRecord(dict[str, Any]):
    """A record of Parquet or `datasets`. In its nested values, a null may stand for an absent field."""


class Shard(abc.ABC):
    """A file, or the like, whose blocks can be read in any order."""

    is_sequential = False  # Whether a block may be of any length, and can only be read from its start.

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        # Rounded up to a power of two, so that mending a line all but never changes the count.
        needed = max(math.ceil(size / BLOCK_BYTES), 1)
        self.blocks = 2 ** (needed - 1).bit_length()

    @abc.abstractmethod
    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        """The block's records, leaving out those before `offset`."""

    def parse(self, content: Any) -> Mapping[str, Any]:
        """The columns of the record that has this content. Raises `ValueError`."""
        return content

    def checksums(self, budget: int) -> list[int]:
        """One for each half of its stored bytes, from about `budget` of them. Empty if it hides them."""
        return []

    @property
    def stores_records_plainly(self) -> bool:
        """Whether its records' sizes add up to about its own."""
        return False

    def share_of_block(self, block: int, head: Sequence[Record]) -> Fraction | None:
        """About how much of the block its first records are. None if only reading it all would tell."""
        return Fraction(sum(record.size for record in head) * self.blocks, self.size)

    def locate(self, offset: int) -> str:
        """Where the record at `offset` is, in words for a message."""
        return f"{self.name}, row {offset + 1}"

    def error_at(self, offset: int, problem: object) -> DataError:
        return DataError(f"{self.locate(offset)}: {problem}")

    def span(self, block: int, offset: int, total: int) -> range:
        """The block's even share of `total` bytes or rows, from `offset` on if reading has begun."""
        start = total * block // self.blocks
        stop = total * (block + 1) // self.blocks
        return range(offset or start, stop)


class File(Shard):
    """A shard on disk or in an object store."""

    def __init__(self, path: epath.Path) -> None:
        super().__init__(str(path), path.stat().length)
        self.path = path
        if self.size <= _MAX_POINTER_BYTES:
            refuse_pointer(path)

    def open(self) -> IO[bytes]:
        file: Any = self.path.open("rb")
        if hasattr(file, "cache"):  # An object store would fetch megabytes ahead for each block.
            file.cache.blocksize = min(file.cache.blocksize, 2 * BLOCK_BYTES)
        return file

    def checksums(self, budget: int) -> list[int]:
        """A larger file is probed at even steps, from its start to its end, where gzip keeps its own sum."""
        probes = min(max(budget // _PROBE_BYTES, 2), _MAX_PROBES)
        if self.size <= max(budget, probes * _PROBE_BYTES):
            length = min(math.ceil(self.size / 2), BLOCK_BYTES)
            starts = list(range(0, self.size, max(length, 1)))
        else:
            length = _PROBE_BYTES
            starts = [(self.size - length) * probe // (probes - 1) for probe in range(probes)]
        sums = [0, 0]
        with reading(self.name), self.open() as file:
            for number, start in enumerate(starts):
                file.seek(start)
                half = 2 * number // len(starts)
                sums[half] = zlib.crc32(file.read(length), sums[half])
        return sums


def refuse_pointer(path: epath.Path) -> None:
    """A repository that keeps its large files elsewhere is cloned with a few lines of text in their place."""
    with path.open("rb") as file:
        head = file.read(_MAX_POINTER_BYTES).removeprefix(codecs.BOM_UTF8)
    if _LFS_POINTER.match(head):
        raise DataError(f"{path} is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`.")
    if _ANNEX_POINTER.fullmatch(head):
        raise DataError(f"{path} is a git-annex pointer, and not the data. Fetch that with `git annex get`.")


class InMemory(Shard):
    """A shard of documents that are already in memory."""

    def __init__(self, name: str, documents: Sequence[Document]) -> None:
        super().__init__(name, sum(map(len, documents)))
        self._documents = documents

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        for index in self.span(block, offset, len(self._documents)):
            document = self._documents[index]
            yield Record(index, len(document), document)

    def parse(self, content: Document) -> BareDocument:
        return BareDocument(text=content)


class RecordsInMemory(Shard):
    """A shard of records, each with its columns, that are already in memory."""

    def __init__(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        self._records = records
        self._sizes = [sum(map(size_of, record.values())) for record in records]
        super().__init__(name, sum(self._sizes))

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        for index in self.span(block, offset, len(self._records)):
            yield Record(index, self._sizes[index], self._records[index])


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns whatever a file system, decompressor or library raises into a `DataError` that says `name`."""
    try:
        yield
    except DataError:
        raise
    except EOFError as error:
        raise DataError(f"{name} is truncated: {error}") from error
    except Exception as error:
        raise DataError(f"Cannot read {name}: {error}") from error


@functools.cache
def warn_once(message: str) -> None:
    """Logs a notice only the first time, since the data is opened again for every evaluation."""
    logging.warning("%s", message)


def evenly_spaced(total: int, most: int) -> list[int]:
    """Up to `most` of `total` indices, each from the middle of an equal stretch."""
    count = min(total, most)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def memory_of(value: Any) -> int:
    """Roughly the bytes that Python holds for a record's content."""
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, dict):
        return _DICT_BYTES + sum(map(memory_of, value.values()))
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, list):
        if value and isinstance(value[0], int | float):
            return _NUMBER_BYTES * len(value)
        return sum(map(memory_of, value))
    return _NUMBER_BYTES


def size_of(value: Any) -> int:
    """Roughly the bytes in a column's value."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | np.ndarray):
        return 4 * len(value)
    return 1
