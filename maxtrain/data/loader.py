"""Batches for training and evaluation, the same however their rows are divided among hosts."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
from ml_collections import FrozenConfigDict

from maxtrain.data import builtin
from maxtrain.data import position as positions
from maxtrain.data.order import Cursor, Stream
from maxtrain.data.packing import FIELDS, Packer
from maxtrain.data.position import Position, merge_positions
from maxtrain.data.shards import Document
from maxtrain.data.sources import Selection, Source
from maxtrain.data.tokenizer_training import train_tokenizer
from maxtrain.data.tokenizers import Tokenizer, load_tokenizer, with_special_tokens
from maxtrain.errors import DataError

__all__ = [
    "Batch",
    "TrainingData",
    "describe_data",
    "evaluation_batches",
    "has_segments",
    "merge_positions",
    "prepare_tokenizer",
]

# int32 [rows, max_target_length] arrays, named by `FIELDS`. Segment 0 is padding.
Batch = dict[str, np.ndarray]
_Sources = Sequence[tuple[Source, float]]

_BATCHES_AHEAD = 4
_ENCODE_CHARACTERS = 256 << 10  # Encoded in one call, which the tokenizer spreads over the cores.
_ROWS_PER_STREAM = 8
_MAX_STREAMS = 64
_SMALL_DATA_BYTES = 16 << 20


def has_segments(config: FrozenConfigDict) -> bool:
    """Whether a row can hold several documents."""
    return config.packing and config.dataset_type != "synthetic" and config.max_segments_per_seq != 1


def describe_data(config: FrozenConfigDict, evaluation: bool = False) -> str:
    return Selection(config, evaluation).describe()


def prepare_tokenizer(config: FrozenConfigDict, evaluation: bool = False) -> Tokenizer | None:
    """The tokenizer that the config names, or else one trained on the data. None if there is no text."""
    sources = [source for source, _ in Selection(config, evaluation).open()]
    texts = [source for source in sources if isinstance(source.first_document, str)]
    if not texts:
        return None
    if not config.tokenizer_path and config.tokenizer_type in ("", "sentencepiece"):
        return train_tokenizer(texts, config.vocab_size)
    tokenizer = load_tokenizer(config.tokenizer_path, config.tokenizer_type, config.hf_access_token)
    _check_size(config, tokenizer)
    return tokenizer


class TrainingData:
    """Rows `rows` of each global batch, prepared in the background. After the last epoch they are padding."""

    def __init__(
        self,
        config: FrozenConfigDict,
        tokenizer: Tokenizer | None,
        *,
        batch_size: int,
        rows: range,
        position: Position | None = None,
    ) -> None:
        synthetic = config.dataset_type == "synthetic"
        sources = [] if synthetic else Selection(config, evaluation=False).open()
        self._position = positions.start(config, sources, _count_streams(config, sources, batch_size))
        if position is not None:
            self._position = positions.resume(position, self._position, config.data_streams)
        if synthetic:
            batches = _synthetic_batches(config, rows, self._position)
        else:
            batches = _batches(config, tokenizer, sources, batch_size, rows, self._position, training=True)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="maxtrain-data")
        self._prepare = lambda: self._thread.submit(next, batches)
        self._ahead = collections.deque(self._prepare() for _ in range(_BATCHES_AHEAD))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch, self._position = self._ahead[0].result()  # A failed batch stays first, and fails again.
        self._ahead.popleft()
        self._ahead.append(self._prepare())
        return {field: batch[field] for field in FIELDS}

    def position(self) -> Position:
        """This host's JSON state after the last batch that it returned; see `merge_positions`."""
        return self._position

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def evaluation_batches(
    config: FrozenConfigDict, tokenizer: Tokenizer | None, *, batch_size: int, rows: range
) -> Iterator[Batch]:
    """Every evaluation document once. `documents` counts those that begin in each row."""
    sources = Selection(config, evaluation=True).open()
    start = positions.start(config, sources, _count_streams(config, sources, batch_size, automatic=True))
    for batch, _ in _batches(config, tokenizer, sources, batch_size, rows, start, training=False):
        if not batch["segment_ids"].any() and not batch["documents"].any():
            return
        yield batch


def _count_streams(
    config: FrozenConfigDict, sources: _Sources, batch_size: int, automatic: bool = False
) -> int:
    if config.data_streams and not automatic:
        return config.data_streams
    if sum(source.size for source, _ in sources) <= _SMALL_DATA_BYTES:
        return 1  # Cheap for every host to read, and all rows end together however few the documents.
    most = min(max(batch_size // _ROWS_PER_STREAM, 1), _MAX_STREAMS)
    return max(count for count in range(1, most + 1) if batch_size % count == 0)


def _synthetic_batches(
    config: FrozenConfigDict, rows: range, start: Position
) -> Iterator[tuple[Batch, Position]]:
    """One batch over and over: it costs nothing, and a model can learn it."""
    length = config.max_target_length
    documents = builtin.random_tokens(config.data_shuffle_seed, rows, length, config.vocab_size)
    packer = Packer(enumerate(documents), length=length, max_segments=1, fill=False)
    batch = _stack([packer.next_row() for _ in rows])
    for drawn in itertools.count(start["batches"] + 1):
        yield dict(batch), {**start, "batches": drawn}


def _batches(
    config: FrozenConfigDict,
    tokenizer: Tokenizer | None,
    sources: _Sources,
    batch_size: int,
    rows: range,
    start: Position,
    training: bool,
) -> Iterator[tuple[Batch, Position]]:
    """Runs the streams that feed `rows`. A stream that also feeds other hosts is run on each of them."""
    count, length = start["count"], config.max_target_length
    if count > batch_size:
        raise DataError(
            f"The data is cut into {count} streams (data_streams), so a batch needs that many rows"
        )
    if tokenizer:
        _check_size(config, tokenizer)
    seed = config.data_shuffle_seed if training and config.enable_data_shuffling else None
    limit = config.max_segments_per_seq if config.max_segments_per_seq > 0 else length

    packers = {}
    for index in range(rows.start * count // batch_size, (rows.stop * count - 1) // batch_size + 1):
        cursors, used = positions.read_stream(start, index)
        documents = Stream(index, count, seed).mix(sources, cursors, config.num_epoch if training else 1)
        packers[index] = Packer(
            _encode(documents, tokenizer, config),
            length=length,
            max_segments=limit if has_segments(config) else 1,
            fill=training,
            place=cursors,
            used=used,
        )
    for drawn in itertools.count(start["batches"]):
        # Where the streams do not divide the batch, they take turns at the spare rows.
        feeders = ((row * count + drawn % count) // batch_size for row in range(batch_size))
        packed = {row: packers[index].next_row() for row, index in enumerate(feeders) if index in packers}
        streams = {str(index): positions.write_stream(p.place, p.used) for index, p in packers.items()}
        yield _stack([packed[row] for row in rows]), {**start, "batches": drawn + 1, "streams": streams}


def _stack(packed: Sequence[tuple[np.ndarray, int]]) -> Batch:
    rows, documents = zip(*packed, strict=True)
    return dict(zip(FIELDS, np.stack(rows, axis=1), strict=True), documents=np.array(documents, np.int32))


def _encode(
    documents: Iterator[tuple[list[Cursor], Document]], tokenizer: Tokenizer | None, config: FrozenConfigDict
) -> Iterator[tuple[list[Cursor], np.ndarray]]:
    add_bos, add_eos = config.add_bos, config.add_eos
    for chunk in _chunks(documents):
        texts = [document for _, document in chunk if isinstance(document, str)]
        encoded = iter(tokenizer.encode_batch(texts) if tokenizer and texts else ())
        for place, document in chunk:
            if isinstance(document, str):
                if tokenizer is None:
                    raise DataError(
                        f"Text ({document!r:.40}) among token ids; make them two parts of a mixture"
                    )
                document = np.array(with_special_tokens(tokenizer, next(encoded), add_bos, add_eos), np.int32)
            yield place, document


def _chunks(
    documents: Iterator[tuple[list[Cursor], Document]],
) -> Iterator[list[tuple[list[Cursor], Document]]]:
    """Groups documents for the tokenizer. Damage is held back until the documents before it are used."""
    chunk, size = [], 0
    try:
        for item in documents:
            chunk.append(item)
            size += len(item[1]) + 1
            if size >= _ENCODE_CHARACTERS:
                yield chunk
                chunk, size = [], 0
    except DataError:
        yield chunk
        raise
    yield chunk


def _check_size(config: FrozenConfigDict, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size > config.vocab_size:
        raise DataError(
            f"The tokenizer has {tokenizer.vocab_size} tokens but vocab_size is {config.vocab_size}; "
            f"set vocab_size to at least {tokenizer.vocab_size}"
        )
