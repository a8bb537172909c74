"""Turns the config's data keys into sources of documents."""

import bisect
import dataclasses
import itertools
import math
import os
import zlib
from collections.abc import Iterator, Sequence

from ml_collections import FrozenConfigDict

from maxtrain.data import builtin, catalogs
from maxtrain.data.files import open_files
from maxtrain.data.shards import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Document,
    InMemory,
    Record,
    Shard,
    reading,
    to_document,
    warn_once,
)
from maxtrain.errors import DataError

_SYNTHETIC_EVALUATION_ROWS = 32
_SAMPLE = 8  # So many records of so many blocks tell whether a source needs a tokenizer.


class Source:
    """One dataset, as a sequence of blocks."""

    def __init__(self, name: str, shards: Sequence[Shard], column: str, vocab_size: int) -> None:
        self.name, self.shards, self._column, self._vocab_size = name, shards, column, vocab_size
        self._starts = [0, *itertools.accumulate(shard.blocks for shard in shards)]
        self.blocks = self._starts[-1]
        self.size = sum(shard.size for shard in shards)
        self.largest_block = max((shard.size // shard.blocks for shard in shards if shard.blocks), default=0)
        self._first = self._first_document()
        self.has_text = isinstance(self._first, str) or self._sample_has_text()

    def records(self, block: int, offset: int = 0) -> Iterator[tuple[Shard, Record]]:
        index = bisect.bisect_right(self._starts, block) - 1
        shard = self.shards[index]
        with reading(shard.name):
            for record in shard.records(block - self._starts[index], offset):
                yield shard, record

    def document(self, shard: Shard, record: Record) -> Document:
        document = self._parse(shard, record)
        if isinstance(document, str) and not self.has_text:
            raise shard.damage(
                record.offset, "text among rows of token ids; make them two parts of a mixture"
            )
        return document

    def _parse(self, shard: Shard, record: Record) -> Document:
        if record.size > MAX_RECORD_BYTES:
            raise shard.damage(record.offset, TOO_LARGE)
        try:
            return to_document(shard.parse(record.content), self._column, self._vocab_size)
        except (ValueError, RecursionError) as error:
            raise shard.damage(record.offset, error) from None

    def _first_document(self) -> Document:
        for block in range(self.blocks):
            for found in self.records(block):
                return self._parse(*found)
        raise DataError(f"{self.name} is empty: it holds no documents")

    def _sample_has_text(self) -> bool:
        blocks = range(0, self.blocks, self.blocks // _SAMPLE + 1)
        sample = (found for block in blocks for found in itertools.islice(self.records(block), _SAMPLE))
        try:
            return any(isinstance(self._parse(*found), str) for found in sample)
        except DataError:  # Reported when the run gets there.
            return False

    def fingerprint(self) -> int:
        """Tells this dataset from others, and survives moving it or mending a record."""
        layout = repr([(os.path.basename(shard.name), shard.blocks) for shard in self.shards])
        first = self._first
        return zlib.crc32(
            first.encode() if isinstance(first, str) else first.tobytes(), zlib.crc32(layout.encode())
        )


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the config names for training, or for evaluation."""

    config: FrozenConfigDict
    evaluation: bool

    def _choose(self, training_key: str, evaluation_key: str) -> str:
        return (self.evaluation and self.config[evaluation_key]) or self.config[training_key]

    @property
    def _kind(self) -> str:
        config = self.config
        own_path = self.evaluation and config.eval_dataset_path
        if config.dataset_type == "synthetic":
            return "paths" if own_path else "synthetic"
        only_hf = (config.hf_path or config.hf_train_files) and not (config.dataset_type or self._path)
        if config.dataset_type == "hf" or only_hf:
            return "paths" if own_path else "hf"
        if not self._path and config.dataset_type:
            raise DataError(f"dataset_type={config.dataset_type} needs a dataset_path")
        return "paths" if self._path else "built-in"

    @property
    def _path(self) -> str:
        return self._choose("dataset_path", "eval_dataset_path")

    @property
    def _split(self) -> str:
        return self.config.eval_split if self.evaluation else self.config.train_split

    @property
    def _hf_files(self) -> str:
        return self._choose("hf_train_files", "hf_eval_files")

    @property
    def _column(self) -> str:
        return self._choose("train_data_columns", "eval_data_columns")[0]

    def describe(self) -> str:
        match self._kind:
            case "synthetic":
                return "synthetic (random tokens)"
            case "built-in":
                part = "a held-out part of " if self.evaluation else ""
                return f"{part}the built-in corpus (Python's manual and library); dataset_path names your own"
            case "hf":
                return f"Hugging Face dataset {self.config.hf_path}, {self._hf_files or self._split}"
        if self.config.dataset_type == "tfds" and not (self.evaluation and self.config.eval_dataset_path):
            return f"{self._choose('dataset_name', 'eval_dataset_name')}, {self._split}, in {self._path}"
        return self._path

    def open(self) -> list[tuple[Source, float]]:
        """The sources, with their weights."""
        config, name = self.config, self.describe()
        parts: list[tuple[str, list[Shard], float]]
        match self._kind:
            case "synthetic":
                rows, length = range(_SYNTHETIC_EVALUATION_ROWS), config.max_target_length
                documents = builtin.random_tokens(config.data_shuffle_seed, rows, length, config.vocab_size)
                parts = [(name, [InMemory(name, documents)], 1.0)]
            case "built-in":
                parts = [(name, [builtin.corpus(held_out=self.evaluation)], 1.0)]
            case "hf":
                parts = [(name, self._open_hf(), 1.0)]
            case _:
                parts = [(path, self._open_path(path), weight) for path, weight in _mixture(self._path)]
        return [
            (Source(path, shards, self._column, config.vocab_size), weight) for path, shards, weight in parts
        ]

    def _open_hf(self) -> list[Shard]:
        config = self.config
        if not config.hf_path:
            raise DataError("A Hugging Face dataset needs an hf_path")
        return catalogs.open_hugging_face(
            config.hf_path,
            name=config.hf_name,
            data_dir=config.hf_data_dir,
            files=self._hf_files,
            split=self._split,
            token=config.hf_access_token,
        )

    def _open_path(self, path: str) -> list[Shard]:
        config = self.config
        if path.startswith("hf:") and not path.startswith("hf://"):
            dataset, _, name = path.removeprefix("hf:").partition(":")
            return catalogs.open_hugging_face(
                dataset, name=name, data_dir="", files="", split=self._split, token=config.hf_access_token
            )
        name = self._choose("dataset_name", "eval_dataset_name")
        if folder := catalogs.find_tfds(path, name):
            return catalogs.open_tfds(folder, self._split, self._column)
        if config.dataset_type == "tfds" and self._path == config.dataset_path:
            expected = name.replace(":", "/")
            raise DataError(f"{path} has no prepared TFDS dataset {name}: no {expected}/dataset_info.json")
        if self._split not in ("train", "validation"):
            warn_once(f"{path} is read whole: plain files have no split {self._split}.")
        return open_files(path, self._column)


def _mixture(paths: str) -> Iterator[tuple[str, float]]:
    """The entries of `path,weight;path,weight`. A weight that is left out is 1."""
    for entry in filter(None, map(str.strip, paths.split(";"))):
        path, _, number = entry.rpartition(",")
        try:
            weight = float(number)
        except ValueError:
            path = ""
        if path and not 0 < weight < math.inf:
            raise DataError(f"The weight of {path} must be a positive number, not {number}")
        yield (path.strip(), weight) if path else (entry, 1.0)
