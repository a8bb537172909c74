"""The binary formats: Parquet, TFRecord and ArrayRecord."""

import contextlib
import functools
import itertools
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np
from etils import epath
from google.protobuf.message import DecodeError

from maxtrain.data import masks
from maxtrain.data.readers.shards import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    ArrowRecord,
    ColumnChoice,
    File,
    Record,
    Shard,
    size_of,
)
from maxtrain.errors import DataError

_HEADER_BYTES = 12  # A TFRecord's length, and the checksum of the length.
_CHECKSUM_BYTES = 4
_BAD_HEADER = "the header is truncated or fails its checksum"
_PARQUET_BATCH_ROWS = 64


class ParquetFile(File):
    """Its blocks are its row groups, of which only the chosen columns are read. Offsets count rows."""

    is_sequential = True

    def __init__(self, path: epath.Path, choose_columns: ColumnChoice) -> None:
        import pyarrow
        from pyarrow import parquet

        super().__init__(path)
        with self.open() as file:
            table = parquet.ParquetFile(file)
            schema = table.schema_arrow
            groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        self._columns = list(choose_columns(schema.names))
        # Sizes decide where windows end, which must not depend on whether the masks are read.
        first, *others = self._columns
        self._sized = [first, *(name for name in others if name not in masks.COLUMNS)]
        # These are read as bytes and decoded in `parse`, so that bad UTF-8 is reported with its row.
        self._strings = [name for name in self._columns if schema.field(name).type == pyarrow.string()]
        self._first_rows = [0, *itertools.accumulate(group.num_rows for group in groups)]
        self.blocks = len(groups)

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        from pyarrow import parquet

        first_row = self._first_rows[block]
        with self.open() as file:
            table = parquet.ParquetFile(
                file,
                metadata=_footer(self),
                buffer_size=BLOCK_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, [block], self._columns, use_threads=False):
                if first_row + len(batch) > offset:
                    for index, row in enumerate(self._rows(batch), first_row):
                        if index >= offset:
                            yield Record(index, sum(_nested_size(row[name]) for name in self._sized), row)
                first_row += len(batch)

    def share_of_block(self, block: int, head: Sequence[Record]) -> Fraction:
        return Fraction(len(head), self._first_rows[block + 1] - self._first_rows[block])

    def _rows(self, batch: Any) -> list[dict[str, Any]]:
        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            columns[name] = _values_of(column.view("binary") if name in self._strings else column)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def parse(self, content: dict[str, Any]) -> dict[str, Any]:
        decoded = {name: content[name].decode() for name in self._strings if content[name] is not None}
        lists = {name: value.tolist() for name, value in content.items() if isinstance(value, np.ndarray)}
        return ArrowRecord(content | decoded | lists)


@functools.lru_cache(64)
def _footer(shard: ParquetFile) -> Any:
    """It describes all the row groups, so reading it for each of them would take quadratic time."""
    from pyarrow import parquet

    with shard.open() as file:
        return parquet.read_metadata(file)


def _values_of(column: Any) -> list[Any]:
    """A column's values. Lists of integers stay arrays, which take an eighth of the memory, until parsed."""
    from pyarrow import types

    is_list = types.is_list(column.type) or types.is_large_list(column.type)
    is_ids = is_list and types.is_integer(column.type.value_type)
    if not is_ids or column.null_count or column.values.null_count:
        return column.to_pylist()
    ids = column.values.to_numpy()
    return [ids[start:stop] for start, stop in itertools.pairwise(column.offsets.to_pylist())]


def _nested_size(value: Any) -> int:
    """Roughly the bytes in a value that may hold others, such as a list of messages or a matrix."""
    if isinstance(value, dict):
        return sum(map(_nested_size, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], str | bytes | list | dict):
        return sum(map(_nested_size, value))
    return size_of(value)


class _Examples(File):
    """A file of serialized `tf.train.Example`s."""

    def __init__(self, path: epath.Path) -> None:
        from tensorflow_datasets.proto import tf_example_pb2

        super().__init__(path)
        self._decode = tf_example_pb2.Example.FromString

    def parse(self, content: bytes) -> dict[str, Any]:
        try:
            features = self._decode(content).features.feature
        except DecodeError:
            raise ValueError("the record is not a tf.train.Example") from None
        row = {}
        for name, feature in features.items():
            kind = feature.WhichOneof("kind") or "int64_list"
            values = list(getattr(feature, kind).value)
            is_one_string = kind == "bytes_list" and len(values) == 1
            row[name] = values[0] if is_one_string else values
        return row


class IndexEntry(NamedTuple):
    """One record of a TFRecord file."""

    offset: int
    length: int
    checksum: bytes


class TFRecordFile(_Examples):
    """Offsets count bytes. A block finds its first record by the checksum in the header."""

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        span = self.span(block, offset, self.size)
        with self.open() as file:
            offset = _find_header(file, span) if span.start else 0
            if offset >= span.stop:
                return
            file.seek(offset)
            while header := file.read(_HEADER_BYTES):
                # Checked even past the block's end: the next block would step over a damaged header.
                if not is_tfrecord_header(header):
                    raise self.error_at(offset, _BAD_HEADER)
                if offset >= span.stop:
                    return
                content = self._content_after(header, file, offset)
                yield Record(offset, len(content), content)
                offset += _HEADER_BYTES + len(content) + _CHECKSUM_BYTES

    def index(self) -> Iterator[IndexEntry]:
        """Steps from header to header, and reads nothing of the records themselves."""
        offset = 0
        with self.open() as file:
            while header := file.read(_HEADER_BYTES):
                if not is_tfrecord_header(header):
                    raise self.error_at(offset, _BAD_HEADER)
                length = int.from_bytes(header[:8], "little")
                end = offset + _HEADER_BYTES + length + _CHECKSUM_BYTES
                if end > self.size:
                    raise self.error_at(offset, "the file is truncated")
                file.seek(end - _CHECKSUM_BYTES)
                yield IndexEntry(offset, length, file.read(_CHECKSUM_BYTES))
                offset = end

    def content_at(self, offset: int) -> bytes:
        """Of the record that `index` found there."""
        with self.open() as file:
            file.seek(offset)
            return self._content_after(file.read(_HEADER_BYTES), file, offset)

    def _content_after(self, header: bytes, file: IO[bytes], offset: int) -> bytes:
        length = int.from_bytes(header[:8], "little")
        if length > MAX_RECORD_BYTES:
            raise self.error_at(offset, TOO_LARGE)
        content = file.read(length)
        checksum = file.read(_CHECKSUM_BYTES)
        if len(checksum) < _CHECKSUM_BYTES:
            raise self.error_at(offset, "the file is truncated")
        if checksum != masked_crc(content):
            raise self.error_at(offset, "the data fails its checksum")
        return content

    def locate(self, offset: int) -> str:
        return f"{self.name}, the record at byte {offset}"


def masked_crc(data: bytes) -> bytes:
    """TFRecord's checksum: CRC-32C, rotated and offset by a constant."""
    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)


def is_tfrecord_header(data: bytes) -> bool:
    return data[8:_HEADER_BYTES] == masked_crc(data[:8])


def _find_header(file: IO[bytes], span: range) -> int:
    """The offset of the first header in `span`, or else its end."""
    file.seek(span.start)
    data = file.read(min(len(span), BLOCK_BYTES) + _HEADER_BYTES)
    for match in re.finditer(rb"(?s)(?=.{4}\0{4})", data):  # The upper half of a length is zero.
        if is_tfrecord_header(data[match.start() : match.start() + _HEADER_BYTES]):
            return span.start + match.start()
    return span.stop


class ArrayRecordFile(_Examples):
    """Offsets count records, which the file's own index finds."""

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        from array_record.python.array_record_module import ArrayRecordReader

        options = "readahead_buffer_size:0,max_parallelism:0,index_storage_option:offloaded"
        reader = ArrayRecordReader(self.name, options, file_reader_buffer_size=BLOCK_BYTES)
        try:
            span = self.span(block, offset, reader.num_records())
            contents = reader.read(span.start, span.stop) if span else []
            for index, content in zip(span, contents, strict=True):
                yield Record(index, len(content), content)
        finally:
            reader.close()  # Raises what went wrong in opening, too.

    def share_of_block(self, block: int, head: Sequence[Record]) -> Fraction:
        from array_record.python.array_record_module import ArrayRecordReader

        with contextlib.closing(ArrayRecordReader(self.name, "index_storage_option:offloaded")) as reader:
            return Fraction(len(head), len(self.span(block, 0, reader.num_records())))


class Excerpt(Shard):
    """Some consecutive records of a shard, as a TFDS split such as `train[:10%]` names them."""

    is_sequential = True

    def __init__(self, shard: Shard, rows: range) -> None:
        super().__init__(f"{shard.name}[{rows.start}:{rows.stop}]", shard.size)
        self.blocks = 1
        self._shard = shard
        self._rows = rows

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        records = itertools.chain.from_iterable(map(self._shard.records, range(self._shard.blocks)))
        for row in range(self._rows.stop):
            record = next(records, None)
            if record is None:
                raise DataError(f"{self._shard.name} is truncated: it ends after {row} records")
            if row in self._rows and record.offset >= offset:
                yield record

    def share_of_block(self, block: int, head: Sequence[Record]) -> Fraction:
        return Fraction(len(head), len(self._rows))

    def checksums(self, budget: int) -> list[int]:
        return self._shard.checksums(budget)

    def parse(self, content: Any) -> Mapping[str, Any]:
        return self._shard.parse(content)

    def locate(self, offset: int) -> str:
        return self._shard.locate(offset)
