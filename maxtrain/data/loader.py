"""Batches for training and evaluation, the same however their rows are divided among hosts."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from ml_collections import FrozenConfigDict

from maxtrain.data import builtin
from maxtrain.data import position as positions
from maxtrain.data.order import Cursor, Stream
from maxtrain.data.packing import FIELDS, Packer
from maxtrain.data.position import Position, merge_positions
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
_Documents = Iterator[tuple[Any, Any]]  # Text or ids, each with its place in the data.

_BATCHES_AHEAD = 4
_ENCODE_CHARACTERS = 256 << 10  # Encoded in one call, which the tokenizer spreads over the cores.
_ENCODERS = ThreadPoolExecutor(2, thread_name_prefix="maxtrain-encode")  # Its threads start on first use.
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
    texts = [source for source, _ in Selection(config, evaluation).open() if source.has_text]
    if not texts:
        return None
    if not config.tokenizer_path and config.tokenizer_type in ("", "sentencepiece"):
        return train_tokenizer(texts, config.vocab_size)
    tokenizer = load_tokenizer(config.tokenizer_path, config.tokenizer_type, config.hf_access_token)
    _check_tokenizer(config, tokenizer, [])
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
        _check_tokenizer(config, tokenizer, sources)
        start = positions.start(config, sources, config.data_streams or _count_streams(sources, batch_size))
        self._position = start if position is None else positions.resume(position, start, config.data_streams)
        if synthetic:
            batches = _synthetic_batches(config, rows, self._position)
        elif (count := self._position["count"]) > batch_size:
            raise DataError(
                f"The data is cut into {count} streams (data_streams), so a batch needs at least {count} "
                f"sequences, not {batch_size}. Raise gradient_accumulation_steps or the batch size."
            )
        else:
            batches = _training_batches(config, tokenizer, sources, batch_size, rows, self._position)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="maxtrain-data")
        self._prepare = lambda: self._thread.submit(next, batches)
        self._ahead = collections.deque(self._prepare() for _ in range(_BATCHES_AHEAD))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        packed, self._position = self._ahead[0].result()  # A failed batch stays first, and fails again.
        self._ahead.popleft()
        self._ahead.append(self._prepare())
        return dict(zip(FIELDS, packed, strict=True))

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
    _check_tokenizer(config, tokenizer, sources)
    count = _count_streams(sources, batch_size)
    packers = {}
    for index in _streams_of(rows, batch_size, count):
        stream = Stream(index, count, seed=None)
        documents = itertools.chain(*(stream.read(source, Cursor(), epochs=1) for source, _ in sources))
        packers[index] = _packer(config, tokenizer, documents, fill=False)
    while True:
        packed, begun = _draw(packers, batch_size, rows, count)
        if not packed.any() and not begun.any():
            return
        yield dict(zip(FIELDS, packed, strict=True), documents=begun)


def _training_batches(
    config: FrozenConfigDict,
    tokenizer: Tokenizer | None,
    sources: _Sources,
    batch_size: int,
    rows: range,
    start: Position,
) -> Iterator[tuple[np.ndarray, Position]]:
    count = start["count"]
    seed = config.data_shuffle_seed if config.enable_data_shuffling else None
    packers = {}
    for index in _streams_of(rows, batch_size, count):
        cursors, used = positions.read_stream(start, index)
        documents = Stream(index, count, seed).mix(sources, cursors, config.num_epoch)
        packers[index] = _packer(config, tokenizer, documents, fill=True)
        packers[index].place, packers[index].used = cursors, used
    for drawn in itertools.count(start["batches"]):
        packed, _ = _draw(packers, batch_size, rows, count, turn=drawn % count)
        streams = {str(index): positions.write_stream(p.place, p.used) for index, p in packers.items()}
        yield packed, {**start, "batches": drawn + 1, "streams": streams}


def _synthetic_batches(
    config: FrozenConfigDict, rows: range, start: Position
) -> Iterator[tuple[np.ndarray, Position]]:
    """One batch over and over: it costs nothing, and a model can learn it."""
    documents = builtin.random_tokens(
        config.data_shuffle_seed, rows, config.max_target_length, config.vocab_size
    )
    packed, _ = _draw(
        {0: _packer(config, None, enumerate(documents), fill=False)}, len(rows), range(len(rows)), 1
    )
    for drawn in itertools.count(start["batches"] + 1):
        yield packed.copy(), {**start, "batches": drawn}


def _count_streams(sources: _Sources, batch_size: int) -> int:
    if sum(source.size for source, _ in sources) <= _SMALL_DATA_BYTES:
        return 1  # Cheap for every host to read, and all rows end together however few the documents.
    most = min(max(batch_size // _ROWS_PER_STREAM, 1), _MAX_STREAMS)
    return max(count for count in range(1, most + 1) if batch_size % count == 0)


def _streams_of(rows: range, batch_size: int, count: int) -> range:
    """The streams that feed `rows`. One that feeds several hosts is run on each of them."""
    return range(rows.start * count // batch_size, (rows.stop * count - 1) // batch_size + 1)


def _draw(
    packers: Mapping[int, Packer], batch_size: int, rows: range, count: int, turn: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The next batch's [field, row, position] array, and how many documents begin in each row."""
    # Where the streams do not divide the batch, they take turns at the spare rows.
    feeders = ((row * count + turn) // batch_size for row in range(batch_size))
    drawn = {row: packers[index].next_row() for row, index in enumerate(feeders) if index in packers}
    packed, begun = zip(*(drawn[row] for row in rows), strict=True)
    return np.stack(packed, axis=1), np.array(begun, np.int32)


def _packer(
    config: FrozenConfigDict, tokenizer: Tokenizer | None, documents: _Documents, fill: bool
) -> Packer:
    length = config.max_target_length
    limit = config.max_segments_per_seq if config.max_segments_per_seq > 0 else length
    encoded = _encode(documents, tokenizer, config) if tokenizer else documents
    return Packer(encoded, length=length, max_segments=limit if has_segments(config) else 1, fill=fill)


def _encode(documents: _Documents, tokenizer: Tokenizer, config: FrozenConfigDict) -> _Documents:
    """Encodes a chunk while the last is packed. Damage waits until the documents before it are used."""

    def encode(chunk: list[tuple[Any, Any]]) -> list[tuple[Any, np.ndarray]]:
        encoded = tokenizer.encode_batch([text for _, text in chunk if isinstance(text, str)])
        marked = (with_special_tokens(tokenizer, ids, config.add_bos, config.add_eos) for ids in encoded)
        arrays = (np.fromiter(ids, np.int32, len(ids)) for ids in marked)
        done = [(place, next(arrays) if isinstance(item, str) else item) for place, item in chunk]
        if too_large and any(ids.max(initial=0) >= config.vocab_size for _, ids in done):
            raise DataError(f"{_sizes(config, tokenizer)}, and the text holds a token that the weights lack")
        return done

    too_large = tokenizer.vocab_size > config.vocab_size
    ahead: list[Future] = []
    chunk, size, limit, damage = [], 0, _ENCODE_CHARACTERS // 16, None  # Small at first, to start soon.
    try:
        for place, document in documents:
            chunk.append((place, document))
            if (size := size + len(document) + 1) >= limit:
                ahead.append(_ENCODERS.submit(encode, chunk))
                chunk, size, limit = [], 0, min(2 * limit, _ENCODE_CHARACTERS)
                if len(ahead) > 1:
                    yield from ahead.pop(0).result()
    except DataError as error:
        damage = error
    for future in ahead:
        yield from future.result()
    yield from encode(chunk)
    if damage:
        raise damage


def _check_tokenizer(config: FrozenConfigDict, tokenizer: Tokenizer | None, sources: _Sources) -> None:
    if tokenizer is None and (texts := [source.name for source, _ in sources if source.has_text]):
        raise DataError(f"{texts[0]} holds text but the run has no tokenizer; name one with tokenizer_path")
    # A published model's tokenizer may have special tokens that its weights lack. `_encode` watches for them.
    has_weights = config.hf_model or config.load_parameters_path or config.load_full_state_path
    if tokenizer and tokenizer.vocab_size > config.vocab_size and not has_weights:
        raise DataError(f"{_sizes(config, tokenizer)}; set vocab_size to at least {tokenizer.vocab_size}")


def _sizes(config: FrozenConfigDict, tokenizer: Tokenizer) -> str:
    return f"The tokenizer has {tokenizer.vocab_size} tokens but vocab_size is {config.vocab_size}"
