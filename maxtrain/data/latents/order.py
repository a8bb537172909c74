"""Which examples each step gets. It depends on the seed and the batch size, and on no host or mesh.

Each bucket is a stream of its examples, shuffled anew in each epoch. A batch runs on across an epoch's end,
so only a bucket's very last one is short. A step takes from the bucket whose next batch lies, at its middle,
the fewest epochs along. So at any time every example has been seen about as often.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import numpy as np

from maxtrain.data.latents.dataset import LatentDataset
from maxtrain.settings import Settings

Drawn = Sequence[int]  # for each bucket, how many examples its stream has given


@dataclass(frozen=True)
class Shuffling(Settings):
    enable_data_shuffling: bool
    data_shuffle_seed: int


class Draw(NamedTuple):
    example: int  # its index in the dataset
    epoch: int


class Order:
    def __init__(self, dataset: LatentDataset, shuffling: Shuffling, epochs: int | None, batch_size: int):
        """With `epochs` of None there is no end."""
        self._epochs = epochs
        self._batch_size = batch_size
        members: dict[Any, list[int]] = {bucket: [] for bucket in dataset.buckets}
        for index, size in enumerate(dataset.sizes):
            members[size].append(index)
        self._counts = [len(indices) for indices in members.values()]
        self._streams = [
            _stream(indices, shuffling, number) for number, indices in enumerate(members.values())
        ]

    def next_step(self, drawn: Drawn, rows: range) -> tuple[list[Draw], Drawn] | None:
        """These rows of the batch, as far as it has them, and `drawn` after it. None at the data's end."""
        batches = [self._next_batch(taken, count) for taken, count in zip(drawn, self._counts, strict=True)]
        middles = {
            bucket: (batch.start + batch.stop) / self._counts[bucket]
            for bucket, batch in enumerate(batches)
            if batch
        }
        if not middles:
            return None
        bucket = min(middles, key=middles.__getitem__)
        places = batches[bucket][rows.start : rows.stop]
        draws = [Draw(self._streams[bucket][place], place // self._counts[bucket]) for place in places]
        return draws, [*drawn[:bucket], batches[bucket].stop, *drawn[bucket + 1 :]]

    def late_examples(self) -> int:
        """Those in buckets so small beside a batch that their first turn comes after the first epoch."""
        late = [count for count in self._counts if len(self._next_batch(0, count)) > 2 * count]
        return sum(late) if len(late) < len(self._counts) else 0

    def _next_batch(self, taken: int, count: int) -> range:
        """Its places in a bucket's stream."""
        stop = taken + self._batch_size
        return range(taken, stop if self._epochs is None else min(stop, self._epochs * count))

    def steps_left(self, drawn: Drawn) -> int | None:
        if self._epochs is None:
            return None
        left = (
            max(self._epochs * count - taken, 0) for taken, count in zip(drawn, self._counts, strict=True)
        )
        return sum(math.ceil(examples / self._batch_size) for examples in left)


def _stream(indices: list[int], shuffling: Shuffling, bucket: int) -> Any:
    stream = grain.MapDataset.source(indices)
    if shuffling.enable_data_shuffling:
        # Grain adds the epoch to the seed, so that neighbouring seeds would share their epochs.
        (seed,) = np.random.SeedSequence([shuffling.data_shuffle_seed, bucket]).generate_state(1)
        stream = stream.shuffle(int(seed))
    return stream.repeat()
