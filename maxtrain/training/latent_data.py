"""A diffusion model's data, as a `RunData` and its `RunFeed`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import grain

from maxtrain.api import Config, Field, Objective
from maxtrain.data.latents import position as positions
from maxtrain.data.latents.batches import Batches, CaptionDropout
from maxtrain.data.latents.dataset import Census, LatentDataset
from maxtrain.data.latents.format import LatentFormat
from maxtrain.data.latents.order import Order, Shuffling
from maxtrain.data.latents.sizes import Geometry
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.diffusion.datasets import NamedLatents
from maxtrain.runtime import process
from maxtrain.training.batches import BatchLayout
from maxtrain.training.feeds import Position, Rows, RunFeed, refuse_own_feeds

_BATCHES_AHEAD = 2
_IN_ORDER = Shuffling(enable_data_shuffling=False, data_shuffle_seed=0)


class LatentData:
    def __init__(self, config: Config, evaluation: bool):
        self._config = config
        self._named = NamedLatents(config, evaluation)

    @functools.cached_property
    def _dataset(self) -> LatentDataset:
        return self._named.open()

    @functools.cached_property
    def _format(self) -> LatentFormat:
        return LatentFormat(self._config).fitted_to(self._dataset)

    @property
    def _fields(self) -> dict[str, Field]:
        sigma = {"sigma": Field((), "float32")} if self._dataset.has_sigmas else {}
        return {**self._format.fields, **sigma}

    def describe(self) -> str:
        return self._named.describe()

    def dictated_keys(self) -> dict[str, Any]:
        length = self._dataset.text_length
        return {} if length == self._config.max_sequence_length else {"max_sequence_length": length}

    def fit(self, objective: Objective) -> tuple[Objective, Mapping[str, Field]]:
        return objective.with_format(self._format), self._fields

    def survey(self, tokenizer: Tokenizer | None) -> Census | None:
        return None if self._named.is_made_up else Census(self._dataset, Geometry.of(self._config))

    def open_feed(
        self, tokenizer: Tokenizer | None, layout: BatchLayout, position: Position | None
    ) -> RunFeed:
        config, dataset = self._config, self._dataset
        refuse_own_feeds(position)
        shuffling = Shuffling.of(config)
        start = positions.start(dataset, shuffling)
        if position:
            start = positions.resume(position, start, dataset, self.describe())
        epochs = None if config.num_epoch == -1 or dataset.is_endless else config.num_epoch
        order = Order(dataset, shuffling, epochs, layout.size)
        if late := order.late_examples():
            process.warn(
                f"{late:,} examples have sizes too rare to fill half a batch of {layout.size}, so their turn "
                "comes only every few epochs. size_buckets=false crops all to one size."
            )
        batches = Batches(dataset, self._fields, order, layout.local_rows, CaptionDropout.of(config))
        return LatentFeed(batches, order, start)

    def evaluation_batches(self, tokenizer: Tokenizer | None, batch_size: int, rows: range) -> Iterator[Rows]:
        order = Order(self._dataset, _IN_ORDER, epochs=1, batch_size=batch_size)
        for batch in Batches(self._dataset, self._fields, order, rows, CaptionDropout()):
            yield batch | {"documents": batch["size"][:, 0] > 0}

    def sources(self) -> list[Any]:
        return [positions.identify(self._dataset)]


class LatentFeed:
    read_ahead = True

    def __init__(self, batches: Batches, order: Order, start: Position):
        batches.set_state(start["drawn"])
        self._batches: Any = grain.experimental.ThreadPrefetchDatasetIterator(batches, _BATCHES_AHEAD)
        self._order = order
        self._position = start

    def read(self) -> tuple[Rows | None, Any]:
        rows = next(self._batches, None)
        self._position = self._position | {"drawn": self._batches.get_state()}
        return rows, self._position

    def has_ended(self) -> bool:
        return False

    def estimate_batches_left(self) -> int | None:
        return self._order.steps_left(self._position["drawn"])

    def to_store(self, positions: list[Any]) -> Position:
        return positions[0]

    def sources(self) -> list[Any]:
        return self._position["sources"]

    def close(self) -> None:
        self._batches.close()
