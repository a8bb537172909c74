"""What a run will make of its conversations or pairs, found before it starts: an example, and counts.

Small data is checked whole, and large data by a sample. Nothing here is random, so all hosts agree.
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtrain.data.conversations import Fitted, ReplyFormat
from maxtrain.data.formats import encode_record
from maxtrain.data.readers.shards import Record, Shard, evenly_spaced
from maxtrain.data.sources import Source
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.errors import DataError

_WHOLE_BYTES = 4 << 20
_WHOLE_RECORDS = 10_000
_SAMPLE_BYTES = 1 << 20
_SAMPLE_RECORDS = 2_000
_SAMPLE_BLOCKS = 16
_SHOWN_CHARACTERS = 400  # Of each stretch of trained tokens, or of context.
_SHOWN_STRETCHES = 8
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), 127)}


@dataclasses.dataclass
class Survey:
    """A record counts as `cut` or as `without_target`, and never as both."""

    unit: str
    length: int
    checked: int = 0
    cut: int = 0
    without_target: int = 0
    is_whole: bool = True
    example: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Its sequences, marked, by name.

    def describe(self) -> str:
        which = f"{self.checked:,}" if self.is_whole else f"a sample of {self.checked:,}"
        counts = (
            f"Of {which} {self.unit}, {self.cut:,} are cut to fit max_target_length={self.length}, "
            f"and {self.without_target:,} are left out with no target."
        )
        lines = [f"  {name}: {text}" for name, text in self.example.items()]
        return "\n".join(["One example, with its trained tokens in [[ ]]:", *lines, counts])

    def results(self) -> dict[str, Any]:
        return {
            "records_checked": self.checked,
            "records_cut": self.cut,
            "records_without_target": self.without_target,
            "all_records_checked": self.is_whole,
        }


def take_survey(sources: Sequence[Source], format: ReplyFormat) -> Survey:
    """`format` has its tokenizer. Raises `DataError` at a malformed record, or if a source has no target."""
    survey = Survey(format.unit, format.token_shape[-1])
    for source in sources:
        records, is_whole = records_to_check(source, share=1 / len(sources))
        survey.is_whole &= is_whole

        kept = 0
        for shard, record in records:
            encoded = source.apply(lambda columns: encode_record(format, columns), shard, record)
            sequences = {} if encoded is None else format.sequences_in(encoded)
            if encoded is None or not all(sequence.ids.size for sequence in sequences.values()):
                continue
            kept += 1
            survey.cut += any(sequence.is_cut for sequence in sequences.values())
            if not survey.example:
                survey.example = {name: mark(format.tokenizer, one) for name, one in sequences.items()}
        if records and not kept:
            raise DataError(
                f"Nothing would be trained: none of the {len(records):,} {format.unit} checked in "
                f"{source.name} has a target. A reply must have the role assistant, and start within "
                f"max_target_length={survey.length} tokens."
            )
        survey.checked += len(records)
        survey.without_target += len(records) - kept
    return survey


def mark(tokenizer: Tokenizer, sequence: Fitted) -> str:
    """The sequence as one line, with its targets in double brackets and its long stretches shortened."""
    is_target = sequence.ids >= 0
    ids = np.where(is_target, sequence.ids, ~sequence.ids).tolist()
    is_target[0] = False
    edges = [0, *(np.flatnonzero(np.diff(is_target)) + 1), len(ids)]

    parts = []
    earlier = ""
    for start, stop in itertools.pairwise(edges[: _SHOWN_STRETCHES + 1]):
        so_far = tokenizer.spell(ids[:stop])  # Alone, a stretch might lose its leading space.
        text = so_far[len(os.path.commonprefix([earlier, so_far])) :]  # noqa: RUF071 (not paths)
        earlier = so_far
        if len(text) > _SHOWN_CHARACTERS:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} ... {text[-half:]}"
        parts.append(f"[[{text}]]" if is_target[start] else text)
    if len(edges) > _SHOWN_STRETCHES + 1:
        parts.append(" ...")
    return "".join(parts).translate(_ESCAPES)


def records_to_check(source: Source, share: float) -> tuple[list[tuple[Shard, Record]], bool]:
    """All of a small source's records or a sample of a large one's, and whether they are all."""
    records = _all_records(source, share)
    return (_sample(source, share), False) if records is None else (records, True)


def _all_records(source: Source, share: float) -> list[tuple[Shard, Record]] | None:
    """None if there are too many."""
    records = []
    size = 0
    for block in range(source.blocks):
        for shard, record in source.records(block):
            records.append((shard, record))
            size += record.size
            if size > share * _WHOLE_BYTES or len(records) > share * _WHOLE_RECORDS:
                return None
    return records


def _sample(source: Source, share: float) -> list[tuple[Shard, Record]]:
    blocks = sorted({0, *evenly_spaced(source.blocks, _SAMPLE_BLOCKS)})
    records = []
    for block in blocks:
        head, _ = source.head(block, math.ceil(share * _SAMPLE_BYTES / len(blocks)))
        records += head
    return [records[index] for index in evenly_spaced(len(records), math.ceil(share * _SAMPLE_RECORDS))]
