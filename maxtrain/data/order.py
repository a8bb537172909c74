"""The order of documents: shuffled, dealt to streams, mixed, and resumable at any point.

Each epoch permutes a source's blocks and deals them to the streams. A stream opens a group of its blocks
at a time, and reads them side by side into a window of documents, which it shuffles. So memory is bounded,
no index is built, and resuming rereads one window.

Checkpoints hold cursors into this order. Changing it needs another position version.
"""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from maxtrain.data.shards import BLOCK_BYTES, Document, Record, Shard
from maxtrain.data.sources import Source

_GROUP_BLOCKS = 32
_GROUP_LARGE_BLOCKS = 4  # These stay open from window to window, each with its buffers.
_FULL_WINDOWS = 4  # More streams than this share as much memory between them.
_MIN_BLOCKS_PER_STREAM = 8  # With fewer, dealing whole blocks would leave some streams far more to read.


class Cursor(NamedTuple):
    """How far a stream is through a source."""

    epoch: int = 0
    group: int = 0
    offsets: Sequence[int | None] = ()  # Where the window starts in each block; None once a block is used up.
    earlier: int = 0  # Records in the group's earlier windows.
    taken: int = 0  # Documents taken from this window.
    total: int = 0  # Documents taken from the source, which keeps a mixture to its weights.


class _BlockReader:
    """Looks one record ahead, to know where the next window starts."""

    def __init__(self, source: Source, block: int, offset: int | None) -> None:
        self._records = iter(()) if offset is None else source.records(block, offset)
        self._next = next(self._records, None)

    @property
    def offset(self) -> int | None:
        return self._next[1].offset if self._next else None

    def take(self, size: int) -> list[tuple[Shard, Record]]:
        records = []
        while self._next and size > 0:
            records.append(self._next)
            size -= max(self._next[1].size, 1)
            self._next = next(self._records, None)
        return records


@dataclasses.dataclass(frozen=True)
class Stream:
    """One of `count` disjoint shares of the data."""

    index: int
    count: int
    seed: int | None  # None keeps the files' order.

    def mix(
        self, sources: Sequence[tuple[Source, float]], cursors: Sequence[Cursor], epochs: int
    ) -> Iterator[tuple[list[Cursor], Document]]:
        """Documents in proportion to the weights, each with the cursors just after it.

        Sources start over as needed, until every one of them has been read `epochs` times.
        """
        cursors = list(cursors)
        if len(sources) == 1:
            for cursor, document in self.read(sources[0][0], cursors[0], epochs):
                yield [cursor], document
            return
        readers = [self.read(source, cursor) for (source, _), cursor in zip(sources, cursors, strict=True)]
        upcoming = [next(reader) for reader in readers]
        while any(cursor.epoch < epochs for cursor, _ in upcoming):
            turn = min(range(len(sources)), key=lambda i: (cursors[i].total + 0.5) / sources[i][1])
            cursors[turn], document = upcoming[turn]
            yield list(cursors), document
            upcoming[turn] = next(readers[turn])

    def read(
        self, source: Source, cursor: Cursor, epochs: float = float("inf")
    ) -> Iterator[tuple[Cursor, Document]]:
        """This stream's documents after `cursor`, each with the cursor just after it."""
        while cursor.epoch < epochs:
            for blocks, shared in self._groups(source, cursor.epoch, cursor.group):
                start = cursor
                for cursor, document in self._read_group(source, blocks, shared, start):
                    yield cursor, document
                cursor = Cursor(cursor.epoch, cursor.group + 1, total=cursor.total)
            cursor = Cursor(cursor.epoch + 1, total=cursor.total)

    def _groups(self, source: Source, epoch: int, first: int) -> Iterator[tuple[list[int], bool]]:
        """The epoch's groups of blocks, each with whether all streams read it and share out its records."""
        order: Any = range(source.blocks)
        width = self._window_blocks if source.largest_block <= BLOCK_BYTES else _GROUP_LARGE_BLOCKS
        if self.seed is None:
            width = 1
        elif source.blocks > width:
            import grain  # Most of a second, which data that fits one group is spared.

            order = grain.MapDataset.range(source.blocks).shuffle(self._seed(epoch))
        coarse = self.count > 1 and source.largest_block * self.count * _MIN_BLOCKS_PER_STREAM > source.size
        dealt = 0 if coarse else source.blocks - source.blocks % self.count
        own = range((self.index + epoch) % self.count, dealt, self.count)
        groups = (
            (places[start : start + width], shared)
            for places, shared in [(own, False), (range(dealt, source.blocks), True)]
            for start in range(0, len(places), width)
        )
        for places, shared in itertools.islice(groups, first, None):
            # Sorted, so that the order of a small dataset does not depend on where its blocks end.
            yield sorted(order[place] for place in places), shared

    def _read_group(
        self, source: Source, blocks: Sequence[int], shared: bool, cursor: Cursor
    ) -> Iterator[tuple[Cursor, Document]]:
        epoch, group, offsets, earlier, taken, total = cursor
        # Unshuffled, a window is one record, so that everything before a damaged one is trained on.
        share = 1 if self.seed is None else self._window_blocks * BLOCK_BYTES // len(blocks)
        readers = _each(
            lambda at: _BlockReader(source, *at), zip(blocks, offsets or [0] * len(blocks), strict=True)
        )
        while any(reader.offset is not None for reader in readers):
            offsets = [reader.offset for reader in readers]
            records = [*itertools.chain(*_each(lambda reader: reader.take(share), readers))]
            order: Sequence[int] = range(len(records))
            if self.seed is not None:
                order = (
                    np.random.RandomState(self._seed(epoch, blocks[0], earlier)).permutation(order).tolist()
                )
            if shared:
                order = order[(self.index + epoch + group + earlier) % self.count :: self.count]
            window, count = [source.document(*records[index]) for index in order[taken:]], len(records)
            del records
            for document in window:
                taken, total = taken + 1, total + 1
                yield Cursor(epoch, group, offsets, earlier, taken, total), document
            earlier, taken = earlier + count, 0

    @property
    def _window_blocks(self) -> int:
        return min(_GROUP_BLOCKS, max(_GROUP_BLOCKS * _FULL_WINDOWS // self.count, 2))

    def _seed(self, *place: int) -> int:
        return zlib.crc32(repr((self.seed, *place)).encode())


def _each(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Maps in threads, since in an object store each block waits on the network."""
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))
