"""Lays documents out in rows, so that a document of n tokens gives n - 1 targets."""

from collections.abc import Iterator
from typing import Any

import numpy as np

FIELDS = ("inputs", "targets", "segment_ids", "positions")


class Packer:
    """Fills rows from `documents`: token ids, each with the place in the data just after it.

    `place` and `used` say where the next row starts: `used` targets into the document after `place`.
    With `fill`, a document is cut wherever a row ends, which leaves no padding. Without, it is only cut
    every `length` targets, so what a token sees does not depend on the documents around it.
    """

    def __init__(
        self, documents: Iterator[tuple[Any, np.ndarray]], *, length: int, max_segments: int, fill: bool
    ) -> None:
        self.place: Any = None
        self.used = 0
        self._documents, self._length, self._max_segments, self._fill = documents, length, max_segments, fill
        self._current: tuple[Any, np.ndarray] | None = None
        self._positions = np.arange(length, dtype=np.int32)

    def next_row(self) -> tuple[np.ndarray, int]:
        """A row of each of `FIELDS`, all padding once the documents end, and how many begin in it."""
        row = np.zeros((len(FIELDS), self._length), np.int32)
        start = segments = begun = 0
        while start < self._length and segments < self._max_segments:
            self._current = self._current or next(self._documents, None)
            if self._current is None:
                break
            after, ids = self._current
            left = max(len(ids) - 1 - self.used, 0)
            count = min(left, self._length - start)
            if start and count < left and not self._fill:
                break
            begun += self.used == 0
            segments += count > 0
            piece = row[:, start : start + count]
            piece[0] = ids[self.used : self.used + count]
            piece[1] = ids[self.used + 1 : self.used + count + 1]
            piece[2] = segments
            piece[3] = self._positions[:count]
            start, self.used = start + count, self.used + count
            if count == left:
                self.place, self.used, self._current = after, 0, None
        return row, begun
