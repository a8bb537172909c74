"""Datasets that are known by name: prepared TFDS folders, and Hugging Face's."""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any

from etils import epath

from maxtrain.data.readers.files import has_data_suffix, open_file
from maxtrain.data.readers.records import Excerpt
from maxtrain.data.readers.shards import (
    ArrowRecord,
    ColumnChoice,
    Record,
    Shard,
    reading,
    refuse_pointer,
    size_of,
)
from maxtrain.errors import DataError

_USUAL_SHARD_BYTES = 256 << 20  # A streamed dataset hides its size.
_FILE_BUILDERS = ("json", "parquet", "arrow", "csv", "text")


def find_tfds(path: str, name: str) -> epath.Path | None:
    """The prepared folder: `path` itself, or that of `name` below it, by default in its newest version."""
    root = epath.Path(path).expanduser()
    dataset, _, version = name.partition(":")
    with reading(path):
        if not root.is_dir():
            return None
        if (root / "features.json").exists() and (root / "dataset_info.json").exists():
            return root
        folders = [info.parent for info in (root / dataset).glob(f"{version or '*'}/dataset_info.json")]
    versions = [folder for folder in folders if re.fullmatch(r"\d+\.\d+\.\d+", folder.name)]
    return max(versions, key=lambda folder: [*map(int, folder.name.split("."))], default=None)


def open_tfds(folder: epath.Path, split: str, choose_columns: ColumnChoice) -> list[Shard]:
    """The shards of a split. TFDS only names the files, as its own reader needs TensorFlow for TFRecord."""
    import tensorflow_datasets as tfds

    def open_part(part: Any) -> Shard:
        shard = open_file(epath.Path(part.filename), choose_columns)
        if part.takes_all and shard.blocks > 1:
            return shard
        # A whole file of one block is read as an excerpt too, which checks how many records it has.
        return Excerpt(shard, range(part.skip, part.skip + part.take))

    with reading(f"split {split!r} of {folder}"), ThreadPoolExecutor(16) as pool:
        splits = tfds.builder_from_directory(folder).info.splits
        return list(pool.map(open_part, splits[split].file_instructions))


class _HuggingFaceShard(Shard):
    """One shard of a streamed dataset, which can only be read from its start."""

    is_sequential = True

    def __init__(self, dataset: Any, name: str, index: int) -> None:
        super().__init__(f"{name} (shard {index})", _USUAL_SHARD_BYTES)
        self.blocks = 1
        self._dataset = dataset
        self._index = index

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        rows = self._dataset.shard(self._dataset.num_shards, self._index)
        for index, row in itertools.islice(enumerate(rows), offset, None):
            yield Record(index, sum(map(size_of, row.values())), row)

    def parse(self, content: dict[str, Any]) -> ArrowRecord:
        return ArrowRecord(content)

    def share_of_block(self, block: int, head: Sequence[Record]) -> Fraction | None:
        split = (self._dataset.info.splits or {}).get(str(self._dataset.split))
        if split is None or not split.num_examples:
            return None
        return Fraction(len(head) * self._dataset.num_shards, split.num_examples)


def local_paths(path: str, data_dir: str, files: str) -> list[str]:
    """What a Hugging Face dataset needs of this machine. Other names may be on the hub."""
    if path.startswith(("/", "./", "../")) or (path not in _FILE_BUILDERS and os.path.isdir(path)):
        return [path]
    if path in _FILE_BUILDERS and files and "::" not in files:
        return [files if "://" in files else os.path.join(data_dir, files)]
    return []


def _refuse_pointers(path: str, data_dir: str, files: str) -> None:
    """The library would read them as text, or fail without naming the cause."""
    for local in local_paths(path, data_dir, files):
        pattern = os.path.join(glob.escape(local), files or "**") if os.path.isdir(local) else local
        for name in glob.iglob(pattern, recursive=True):
            if os.path.isfile(name) and (files or has_data_suffix(name)):
                refuse_pointer(epath.Path(name))


def open_hugging_face(
    path: str, *, name: str, data_dir: str, files: str, split: str, token: str, decode: bool = True
) -> list[Shard]:
    """The shards of a split, streamed. The arguments are those of `datasets.load_dataset`.

    Without `decode`, a picture or a clip stays the `bytes` or the `path` of its file.
    """
    try:
        import datasets
    except ImportError:
        raise DataError("Hugging Face datasets need the hf extra, or pip install datasets") from None

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it calls a server even for local files.
    whole_split = re.split(r"\W", split)[0]  # `train`, of `train[:10%]`
    with reading(f"the Hugging Face dataset {path} {files}".strip()):
        _refuse_pointers(path, data_dir, files)
        dataset = datasets.load_dataset(
            path,
            name or None,
            data_dir=data_dir or None,
            data_files={whole_split: files} if files else None,
            split=split,
            streaming=True,
            token=token or None,
        )
        if not decode and dataset.features:
            dataset = dataset.decode(False)
    return [_HuggingFaceShard(dataset, files or path, index) for index in range(dataset.num_shards)]
