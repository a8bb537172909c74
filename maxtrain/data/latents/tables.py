"""Pictures or clips in one column of a table, with their captions in another: Parquet, or Hugging Face's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from maxtrain.data.latents.dataset import Skipped
from maxtrain.data.latents.originals import Original, find_column, with_captions
from maxtrain.data.readers.shards import ColumnChoice, Shard, reading
from maxtrain.settings import Settings


@dataclass(frozen=True)
class Columns(Settings):
    image_column: str
    caption_column: str

    def choose(self, columns: Sequence[str]) -> list[str]:
        """The pictures' column, and the captions'."""
        return [
            find_column(columns, self.image_column, "image_column"),
            find_column(columns, self.caption_column, "caption_column"),
        ]


def rows_of(shard: Shard, choose: ColumnChoice) -> Iterator[tuple[int, list[Any]]]:
    """Each row's offset, and its cells in the chosen columns."""
    with reading(shard.name):
        for block in range(shard.blocks):
            for record in shard.records(block):
                try:
                    row = shard.parse(record.content)
                    cells = [row.get(column) for column in choose(list(row))]
                except ValueError as error:
                    raise shard.error_at(record.offset, error) from None
                yield record.offset, cells


def read_tables(shards: Sequence[Shard], columns: Columns) -> Iterator[Original | Skipped]:
    for shard in shards:
        for offset, (picture, caption) in rows_of(shard, columns.choose):
            name = shard.locate(offset)
            if file := _file_in(picture, epath.Path(shard.name).parent):
                yield with_captions(name, [caption], file)
            else:
                yield Skipped(name, f"its {columns.image_column} holds no file, but {picture!r:.60}")


def _file_in(cell: Any, folder: epath.Path) -> bytes | epath.Path | None:
    """`datasets` stores a picture as its file's `bytes`, or else as its `path`. `folder` is the table's."""
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str) and cell and "://" not in cell.removeprefix("hf://"):
        return epath.Path(cell) if epath.Path(cell).exists() else folder / cell
    return cell if isinstance(cell, bytes) else None
