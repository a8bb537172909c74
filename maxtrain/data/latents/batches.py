"""One host's rows of each batch of latents. It reads no other examples than those."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np

from maxtrain.api import Field
from maxtrain.data.latents.dataset import LatentDataset
from maxtrain.data.latents.order import Draw, Drawn, Order
from maxtrain.settings import Settings

Batch = dict[str, np.ndarray]
_READING_THREADS = 16


@dataclass(frozen=True)
class CaptionDropout(Settings):
    caption_dropout_rate: float = 0.0
    init_weights_seed: int = 0

    def drops(self, example: int) -> bool:
        if not self.caption_dropout_rate:
            return False
        return np.random.default_rng([self.init_weights_seed, example]).random() < self.caption_dropout_rate


class Batches:
    """An iterator that Grain can read ahead. Rows that a short batch lacks are zeros."""

    def __init__(
        self,
        dataset: LatentDataset,
        fields: Mapping[str, Field],
        order: Order,
        rows: range,
        dropout: CaptionDropout,
    ):
        self._dataset = dataset
        self._fields = fields
        self._order = order
        self._rows = rows
        self._dropout = dropout
        self._empty_caption = dataset.empty_caption() if dropout.caption_dropout_rate else None
        self._drawn: Drawn = [0] * len(dataset.buckets)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        step = self._order.next_step(self._drawn, self._rows)
        if step is None:
            raise StopIteration
        draws, drawn = step
        batch = {
            name: np.zeros((len(self._rows), *one.shape), one.dtype) for name, one in self._fields.items()
        }
        with ThreadPoolExecutor(_READING_THREADS) as pool:
            list(pool.map(functools.partial(self._fill, batch), range(len(draws)), draws))
        self._drawn = drawn
        return batch

    def get_state(self) -> Drawn:
        return self._drawn

    def set_state(self, state: Drawn) -> None:
        self._drawn = state

    def _fill(self, batch: Batch, row: int, draw: Draw) -> None:
        example = self._dataset.read(draw.example, draw.epoch)
        # Data that is smaller than a batch gives a step one picture twice, but from two epochs.
        number = (draw.epoch * len(self._dataset.sizes) + draw.example) % 2**32
        _, frames, rows, columns = example.latents.shape
        batch["latents"][row, :, :frames, :rows, :columns] = example.latents
        batch["size"][row] = frames, rows, columns
        batch["example"][row] = number
        if "sigma" in batch:
            batch["sigma"][row] = example.sigma

        caption = self._empty_caption if self._dropout.drops(number) else example.caption
        if caption is None:  # Zeros stand for an empty prompt whose encoding is unknown.
            return
        batch["text"][row, : len(caption.text)] = caption.text
        if "pooled" in batch:
            batch["pooled"][row] = caption.pooled
