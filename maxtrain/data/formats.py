"""How a format turns records into examples.

A `PackedFormat` gives documents, and lays them out in rows itself. Any other `Format` gives whole rows.
"""

import abc
import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

from maxtrain.api import Config, Field, Format
from maxtrain.data import masks
from maxtrain.data.packing import FIELDS, LOSS_WEIGHTS, Packer, PackingOptions, Row, RowMaker, row_of
from maxtrain.data.readers import builtin
from maxtrain.data.readers.shards import BareDocument, Document, warn_once
from maxtrain.errors import DataError
from maxtrain.rules import Rules

Example = Any  # A row, or a document of a `PackedFormat`.

__all__ = ["TextFormat"]


class PackedFormat(Format):
    """A format whose `encode` gives a document of any length, and whose rows of tokens may hold several."""

    def __init__(self, config: Config) -> None:
        self._length = config.max_target_length
        self.token_shape = (self._length,)
        self.fields = dict.fromkeys(FIELDS, Field(self.token_shape, "int32", ("length",)))
        self._random_documents = config.synthetic_documents_per_row
        fills_rows = config.dataset_type == "synthetic" and self._random_documents == 1
        self.packed = config.packing and not fills_rows and config.max_segments_per_seq != 1
        self._segment_limit = config.max_segments_per_seq
        self._vocab_size = config.vocab_size

    @property
    def _max_segments(self) -> int:
        if not self.packed:
            return 1
        return self._segment_limit if self._segment_limit > 0 else self._length

    @abc.abstractmethod
    def to_document(self, encoded: Any, record: Mapping[str, Any], vocab_size: int) -> Any:
        """What `encode` gave for the record, checked, as `row_maker` takes it. Raises `ValueError`."""

    @abc.abstractmethod
    def row_maker(self, documents: Iterator[tuple[Any, Any]], options: PackingOptions) -> RowMaker:
        """Lays out the documents of one stream, each of which comes with its place in the data."""

    def random_row(self, seed: int, index: int) -> Row:
        rows = range(index, index + 1)
        documents = builtin.random_tokens(seed, rows, self._length, self._vocab_size, self._random_documents)
        return row_of(documents, self._length, weighted=LOSS_WEIGHTS in self.fields)

    def complete(self, rows: Mapping[str, Any]) -> Mapping[str, Any]:
        """Without `segment_ids` each row is one document. `positions` count from each document's start."""
        if "inputs" not in rows or "targets" not in rows:
            return rows  # The caller names what is missing.
        for name in ("inputs", "targets"):
            ids = np.asarray(rows[name])
            if ids.size and (ids.min() < 0 or ids.max() >= self._vocab_size):
                raise DataError(
                    f"The feed's {name} run from {ids.min()} to {ids.max()}, "
                    f"but vocab_size={self._vocab_size}."
                )
        segment_ids = np.asarray(rows.get("segment_ids", np.ones(np.shape(rows["inputs"]), np.int32)))
        is_real = segment_ids != 0
        is_start = is_real & (np.diff(segment_ids, prepend=0) != 0)
        if not self.packed and is_start[..., 1:].any():
            raise DataError("The feed packs documents, or pads before one. That needs packing=true.")
        index = np.arange(segment_ids.shape[-1], dtype=np.int32)
        latest_start = np.maximum.accumulate(np.where(is_start, index, 0), axis=-1)
        positions = np.where(is_real, index - latest_start, 0)
        defaults = {"segment_ids": segment_ids, "positions": positions}
        if LOSS_WEIGHTS in self.fields:
            defaults[LOSS_WEIGHTS] = is_real
        return {**defaults, **rows}


class TextFormat(PackedFormat):
    """Its `encode` gives a document and not a row: the loader tokenizes documents, and packs them.

    A subclass may override `encode` alone. It then gets every column, unless it sets `columns`.
    """

    name = "text"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._column = config.train_data_columns[0]
        self._evaluation_column = (config.eval_data_columns or config.train_data_columns)[0]
        self._reads_masks = Rules.of(config).reads_masks

    def encode(self, record: Mapping[str, Any]) -> Any:
        """The record's text or token ids. A subclass may also give None, to leave the record out."""
        if isinstance(record, BareDocument):
            return record["text"]
        value = record[self.choose_column(list(record))]
        if value is None:
            raise ValueError(_not_a_document(value))
        return value

    def choose_column(self, found: Sequence[str]) -> str:
        """The one of the columns `found` that holds the document. `tokens` or `input_ids` does for `text`."""
        if self._column in found:
            return self._column
        for column in ("tokens", "input_ids"):
            if self._column == "text" and column in found:
                return column
        raise ValueError(
            f"there is no column {self._column!r}, only {sorted(found)}; "
            "name the right one with train_data_columns or eval_data_columns"
        )

    def for_evaluation(self) -> Self:
        """A copy that reads the column of `eval_data_columns`."""
        other = copy.copy(self)
        other._column = self._evaluation_column
        return other

    def to_document(self, encoded: Any, record: Mapping[str, Any], vocab_size: int) -> Document:
        if isinstance(encoded, str | bytes) or not reads_masks(self):
            return _as_document(encoded, vocab_size)
        return _as_masked_document(encoded, record, vocab_size)

    def row_maker(self, documents: Iterator[tuple[Any, Any]], options: PackingOptions) -> RowMaker:
        return Packer(
            documents,
            length=self._length,
            max_segments=self._max_segments,
            fill=options.fill,
            weighted=options.weighted,
        )


class RecordText(TextFormat):
    """Reads all the text in another format's records, before there is a tokenizer for that format."""

    def __init__(self, config: Config, format: Format) -> None:
        super().__init__(config)
        self.columns = format.columns
        self._format = format

    def encode(self, record: Mapping[str, Any]) -> str:
        text = "\n".join(_texts_in(dict(record)))
        return text.encode(errors="replace").decode()

    def built_in_records(self, held_out: bool) -> Sequence[Mapping[str, Any]] | None:
        records = self._format.built_in_records(held_out)
        if records is None:
            raise no_data_for(self._format, "built-in")
        return records


class RandomRows(Format):
    """Another format's synthetic rows, as a dataset whose records are their numbers."""

    def __init__(self, format: Format, seed: int) -> None:
        if format.random_row(seed, 0) is None:
            raise no_data_for(format, "synthetic")
        self.fields = format.fields
        self._format = format
        self._seed = seed

    def encode(self, record: Mapping[str, Any]) -> Any:
        return self._format.random_row(self._seed, record["row"])


def no_data_for(format: Format, kind: str) -> DataError:
    return DataError(
        f"{type(format).__name__} makes its rows from the records of a dataset, and {kind} data "
        "has none. Name one with dataset_path, and leave dataset_type unset."
    )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield value.decode(errors="ignore")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def reads_masks(format: Format) -> bool:
    """Whether masks apply to the format's ids. An `encode` of the user's own sees to its columns itself."""
    return isinstance(format, TextFormat) and type(format).encode is TextFormat.encode and format._reads_masks


def warn_of_unread_masks(format: TextFormat, found: Sequence[str]) -> None:
    """Tokenizing a dataset with `datasets` leaves its text beside the ids."""
    column = format.choose_column(found)
    if column == "text" and "input_ids" in found:
        unread = ", ".join(name for name in ("input_ids", *masks.COLUMNS) if name in found)
        warn_once(f"The column text is read, and not {unread}. train_data_columns=input_ids reads those.")


def columns_to_read(format: Format, found: Sequence[str]) -> Sequence[str]:
    """Those of a table's columns that the format needs. Raises `ValueError`."""
    if isinstance(format, TextFormat) and type(format).encode is TextFormat.encode:
        column = format.choose_column(found)
        if not reads_masks(format):
            return [column]
        if column == "text" and "input_ids" in found:
            warn_of_unread_masks(format, found)
            return [column]
        return [column, *(name for name in masks.COLUMNS if name in found and name != column)]
    if format.columns and set(format.columns) <= set(found):
        return format.columns
    # If one is missing, `encode` may do without it. If it cannot, the message then lists all that there are.
    return found


def encode_record(format: Format, record: Mapping[str, Any]) -> Any:
    """What the format's `encode` gives. Raises `ValueError`."""
    try:
        return format.encode(_with_strings(record) if isinstance(format, PackedFormat) else record)
    except KeyError as error:
        raise ValueError(
            f"{type(format).__name__}.encode found no {error}; the record's columns are {sorted(record)}"
        ) from error


def to_example(format: Format, record: Mapping[str, Any], vocab_size: int) -> Example | None:
    """What the format makes of a record, checked; None if it leaves the record out. Raises `ValueError`."""
    encoded = encode_record(format, record)
    if encoded is None:
        return None
    if isinstance(format, PackedFormat):
        return format.to_document(encoded, record, vocab_size)
    return _as_row(encoded, format)


def _with_strings(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record with its bytes decoded where they are UTF-8, since TFRecord stores text as bytes."""
    strings = {}
    for name, value in record.items():
        if isinstance(value, bytes):
            with contextlib.suppress(UnicodeDecodeError):
                strings[name] = value.decode()
    return {**record, **strings} if strings else record


def _as_document(value: Any, vocab_size: int) -> Document:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return value

    return in_vocabulary(_as_ids(value), vocab_size)


def _as_masked_document(value: Any, record: Mapping[str, Any], vocab_size: int) -> np.ndarray:
    ids = _as_ids(value)
    if not any(name in record for name in masks.COLUMNS):
        return in_vocabulary(ids, vocab_size)
    kept, is_target = masks.apply(ids, record)
    kept = in_vocabulary(kept, vocab_size)  # Padding may have any id.
    return np.where(is_target, kept, ~kept)


def _as_ids(value: Any) -> np.ndarray:
    ids = np.asarray(value)
    if ids.dtype.kind == "f" and np.isfinite(ids).all() and (ids % 1 == 0).all():
        ids = ids.astype(np.int64)  # Whole numbers that were written as 1.0, or an empty list.
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(_not_a_document(value))
    return ids


def in_vocabulary(ids: np.ndarray, vocab_size: int) -> np.ndarray:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if outside.size:
        problem = f"token id {outside[0]} is outside the vocabulary (vocab_size={vocab_size})"
        if ids.min() >= 0:
            problem += f"; these ids need a vocab_size of at least {int(ids.max()) + 1}"
        raise ValueError(problem)
    return ids.astype(np.int32)


def _not_a_document(value: Any) -> str:
    return f"expected text or a list of token ids, found {value!r:.60}"


def _as_row(encoded: Any, format: Format) -> Row:
    """The arrays that `encode` gave, with the shapes and types of the format's fields."""
    origin = f"{type(format).__name__}.encode"
    if not isinstance(encoded, Mapping):
        raise ValueError(f"{origin} must give an array for each of {[*format.fields]}, not {encoded!r:.60}")
    if set(encoded) != set(format.fields):
        raise ValueError(f"{origin} gave the fields {[*encoded]}, but the format has {[*format.fields]}")

    row = {}
    for name, field in format.fields.items():
        given = np.asarray(encoded[name])
        if given.shape != tuple(field.shape):
            raise ValueError(f"{origin} gave {name} the shape {given.shape}, but its field has {field.shape}")
        if field.dtype == "object":  # for a rollout to read, on the host
            row[name] = given
            continue
        if not np.can_cast(given.dtype, np.float64, "same_kind"):
            raise ValueError(f"{origin} gave {name} values that are not numbers: {encoded[name]!r:.60}")
        with np.errstate(invalid="ignore", over="ignore"):
            row[name] = given.astype(field.dtype)
        if not _keeps_values(given, row[name]):
            raise ValueError(f"{origin} gave {name} values that {field.dtype} cannot hold")
    return row


def _keeps_values(given: np.ndarray, converted: np.ndarray) -> bool:
    """Whether a conversion lost nothing, other than by rounding to a narrower floating-point type."""
    if converted.dtype.kind in "biu":
        return np.array_equal(given, converted)
    return np.array_equal(np.isfinite(given), np.isfinite(converted))
