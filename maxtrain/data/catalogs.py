"""Datasets that are known by name: prepared TFDS folders, and Hugging Face's."""

import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath

from maxtrain.data.files import open_file
from maxtrain.data.record_files import Excerpt
from maxtrain.data.shards import Record, Shard, reading, size_of
from maxtrain.errors import DataError

_USUAL_SHARD_BYTES = 256 << 20  # A streamed dataset hides its size.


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


def open_tfds(folder: epath.Path, split: str, column: str) -> list[Shard]:
    """TFDS says which files make up the split. Its own reader would need TensorFlow for TFRecord."""
    import tensorflow_datasets as tfds

    def open_part(part: Any) -> Shard:
        shard = open_file(epath.Path(part.filename), column)
        whole = part.takes_all and shard.blocks > 1  # An excerpt also checks how many records there are.
        return shard if whole else Excerpt(shard, range(part.skip, part.skip + part.take))

    with reading(f"split {split!r} of {folder}"), ThreadPoolExecutor(16) as pool:
        splits = tfds.builder_from_directory(folder).info.splits
        return list(pool.map(open_part, splits[split].file_instructions))


class _HuggingFaceShard(Shard):
    """One shard of a streamed dataset, which can only be read from its start."""

    def __init__(self, dataset: Any, name: str, index: int) -> None:
        super().__init__(f"{name} (shard {index})", _USUAL_SHARD_BYTES)
        self.blocks, self._dataset, self._index = 1, dataset, index

    def records(self, block: int, offset: int = 0) -> Iterator[Record]:
        rows = self._dataset.shard(self._dataset.num_shards, self._index)
        for index, row in itertools.islice(enumerate(rows), offset, None):
            yield Record(index, sum(map(size_of, row.values())), row)


def open_hugging_face(
    path: str, *, name: str, data_dir: str, files: str, split: str, token: str
) -> list[Shard]:
    try:
        import datasets
    except ImportError:
        raise DataError("Hugging Face datasets need the hf extra, or pip install datasets") from None

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it calls a server even for local files.
    with reading(f"the Hugging Face dataset {path} {files}".strip()):
        dataset = datasets.load_dataset(
            path,
            name or None,
            data_dir=data_dir or None,
            data_files={re.split(r"\W", split)[0]: files} if files else None,
            split=split,
            streaming=True,
            token=token or None,
        )
    return [_HuggingFaceShard(dataset, files or path, index) for index in range(dataset.num_shards)]
