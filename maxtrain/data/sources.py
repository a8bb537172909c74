"""One dataset, read through a format."""

import bisect
import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from maxtrain.api import Format
from maxtrain.data import masks
from maxtrain.data.formats import Example, TextFormat, reads_masks, to_example, warn_of_unread_masks
from maxtrain.data.readers.shards import MAX_RECORD_BYTES, TOO_LARGE, Record, Shard, reading
from maxtrain.errors import DataError

_SAMPLE = 8  # So many records of so many blocks tell whether a source needs a tokenizer.


class Source:
    """The blocks of a dataset's shards, numbered in a row. `weight` is its share of a mixture."""

    def __init__(
        self, name: str, shards: Sequence[Shard], format: Format, vocab_size: int, weight: float = 1.0
    ) -> None:
        self.name = name
        self.shards = shards
        self.weight = weight
        self.format = format
        self._vocab_size = vocab_size
        self._gives_documents = isinstance(format, TextFormat)

        self._first_blocks = [0, *itertools.accumulate(shard.blocks for shard in shards)]
        self.blocks = self._first_blocks[-1]
        self.size = sum(shard.size for shard in shards)
        self.largest_block = max((shard.size // shard.blocks for shard in shards if shard.blocks), default=0)
        self.is_sequential = any(shard.is_sequential for shard in shards)

        self._first_record, self._first_example = self._find_first()
        self.has_text = False
        self.chooses_targets = False  # Whether its ids come with labels, so that batches need loss weights.
        if self._gives_documents:
            self._inspect()

    def find(self, block: int) -> tuple[Shard, int]:
        """The shard that holds the block, and the block's number there."""
        index = bisect.bisect_right(self._first_blocks, block) - 1
        return self.shards[index], block - self._first_blocks[index]

    def block_size(self, block: int) -> Fraction:
        """About how many stored bytes the block has."""
        shard, _ = self.find(block)
        return Fraction(max(shard.size, 1), shard.blocks)

    def head(self, block: int, size: int) -> tuple[list[tuple[Shard, Record]], bool]:
        """The block's records up to `size` bytes, or up to any damage, and whether they are all it has."""
        records: list[tuple[Shard, Record]] = []
        try:
            for shard, record in self.records(block):
                if size <= 0:
                    return records, False
                records.append((shard, record))
                size -= max(record.size, 1)
        except DataError:
            return records, False  # It is reported when the run gets there.
        return records, True

    def records(self, block: int, offset: int = 0) -> Iterator[tuple[Shard, Record]]:
        """The block's records from `offset` on, each with the shard that can parse it."""
        shard, block_in_shard = self.find(block)
        with reading(shard.name):
            for record in shard.records(block_in_shard, offset):
                yield shard, record

    def examples(self, records: Sequence[tuple[Shard, Record]]) -> Iterable[Example | None]:
        """The example of each record, or None for one that the format leaves out."""
        if self._gives_documents:
            return [self._document(shard, record) for shard, record in records]
        # A padded row can be far larger than its record, so rows are made only as they are used.
        return (self._example(shard, record) for shard, record in records)

    def is_sound(self, shard: Shard, record: Record) -> bool:
        """Whether training could use the record as it is."""
        try:
            self._example(shard, record)
        except DataError:
            return False
        return True

    def blocks_of(self, shard_index: int) -> range:
        return range(self._first_blocks[shard_index], self._first_blocks[shard_index + 1])

    def fingerprint(self) -> int:
        """Tells this dataset from others, and survives moving it or mending a record."""
        layout = repr([(os.path.basename(shard.name), shard.blocks) for shard in self.shards])
        if isinstance(self._first_example, str):
            first = self._first_example.encode()
        elif reads_masks(self.format):
            # The ids as they are stored, so that the fingerprint is that of a run that read no masks.
            first = np.asarray(self.format.encode(self._first_record)).astype(np.int32).tobytes()
        elif not self._gives_documents:
            # A row changes with keys such as its length, which a resumed run may set. Its record does not.
            first = json.dumps(self._first_record, sort_keys=True, default=as_json).encode()
        else:
            first = self._first_example.tobytes()
        return zlib.crc32(layout.encode() + first)

    def _document(self, shard: Shard, record: Record) -> Example | None:
        document = self._example(shard, record)
        if isinstance(document, str) and not self.has_text:
            problem = "text among rows of token ids; make them two parts of a mixture"
            raise shard.error_at(record.offset, problem)
        if isinstance(document, np.ndarray) and not self.chooses_targets and document.min(initial=0) < 0:
            problem = "labels among rows that have none; make them two parts of a mixture"
            raise shard.error_at(record.offset, problem)
        return document

    def _example(self, shard: Shard, record: Record) -> Example | None:
        return self.apply(lambda columns: to_example(self.format, columns, self._vocab_size), shard, record)

    def apply(self, function: Callable[[Mapping[str, Any]], Any], shard: Shard, record: Record) -> Any:
        """Calls `function` on the record's columns. An error then names the record's file and line."""
        if record.size > MAX_RECORD_BYTES:
            raise shard.error_at(record.offset, TOO_LARGE)
        try:
            return function(shard.parse(record.content))
        except (ValueError, RecursionError) as error:
            raise shard.error_at(record.offset, error) from error
        except Exception as error:  # A fault in the format's own code, which keeps its traceback.
            error.add_note(f"The record was {shard.locate(record.offset)}.")
            raise

    def _find_first(self) -> tuple[dict[str, Any], Example]:
        """The first record that the format keeps, and its example."""
        left_out = 0
        for block in range(self.blocks):
            for shard, record in self.records(block):
                example = self._example(shard, record)
                if example is not None:
                    return dict(shard.parse(record.content)), example
                left_out += 1
        if left_out:
            name = type(self.format).__name__
            raise DataError(f"{self.name} gives nothing: {name}.encode leaves out all {left_out} records")
        raise DataError(f"{self.name} is empty: it holds no documents")

    def _inspect(self) -> None:
        """Sets `has_text` and `chooses_targets` from a sample."""
        has_masks = reads_masks(self.format)
        if has_masks and isinstance(self.format, TextFormat) and "text" in self._first_record:
            with contextlib.suppress(ValueError):  # Data without columns has none to choose from.
                warn_of_unread_masks(self.format, list(self._first_record))
        self.has_text = isinstance(self._first_example, str)
        if self.has_text:
            return
        self.chooses_targets = has_masks and masks.chooses_targets(self._first_record)
        with contextlib.suppress(DataError):  # It is reported when the run gets there.
            for block in range(0, self.blocks, self.blocks // _SAMPLE + 1):
                for shard, record in itertools.islice(self.records(block), _SAMPLE):
                    if isinstance(self._example(shard, record), str):
                        self.has_text = True
                    elif has_masks and masks.chooses_targets(shard.parse(record.content)):
                        self.chooses_targets = True


def as_json(value: Any) -> str:
    """Stands in for a value that JSON lacks. Its `repr` might hold an address, which no other run shares."""
    return value.hex() if isinstance(value, bytes) else type(value).__name__
