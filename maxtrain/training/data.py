"""The data that the keys name, as training and evaluation see it. The objective's format decides its kind."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from maxtrain.api import Config, Field, Objective
from maxtrain.data import loader
from maxtrain.data import position as positions
from maxtrain.data.latents.format import LatentFormat
from maxtrain.data.order import OrderSettings
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.training.batches import BatchLayout
from maxtrain.training.feeds import LoaderFeed, Position, Rows, RunFeed
from maxtrain.training.rollouts import RolloutFeed


class Survey(Protocol):
    def describe(self) -> str: ...

    def results(self) -> dict[str, Any]: ...


class RunData(Protocol):
    """The data for training, or for evaluation. Making one and describing it read nothing."""

    def describe(self) -> str:
        """In a few words."""

    def dictated_keys(self) -> dict[str, Any]:
        """The keys that must take other values to suit the data."""

    def fit(self, objective: Objective) -> tuple[Objective, Mapping[str, Field]]:
        """The objective as it reads this data, and the fields of its batches."""

    def survey(self, tokenizer: Tokenizer | None) -> Survey | None:
        """What the user should know of the data before the first step."""

    def open_feed(
        self, tokenizer: Tokenizer | None, layout: BatchLayout, position: Position | None
    ) -> RunFeed:
        """Raises `OtherData` if the position was saved with other data."""

    def evaluation_batches(self, tokenizer: Tokenizer | None, batch_size: int, rows: range) -> Iterator[Rows]:
        """These rows of each batch, with every example once. `documents` counts those that begin in a row."""

    def sources(self) -> list[Any]:
        """What identifies the data, as a position has it."""


class StreamedData:
    """Records that the format encodes as they are read: text, conversations, and any format of a user's."""

    def __init__(self, config: Config, objective: Objective, evaluation: bool):
        self._config = config
        self._objective = objective
        self._format = objective.format
        self._evaluation = evaluation

    def describe(self) -> str:
        return loader.describe_data(self._config, self._evaluation)

    def dictated_keys(self) -> dict[str, Any]:
        return {}

    def fit(self, objective: Objective) -> tuple[Objective, Mapping[str, Field]]:
        return objective, loader.batch_fields(self._config, self._format, self._evaluation)

    def survey(self, tokenizer: Tokenizer | None) -> Survey | None:
        return loader.survey_data(self._config, self._format, tokenizer, self._evaluation)

    def open_feed(
        self, tokenizer: Tokenizer | None, layout: BatchLayout, position: Position | None
    ) -> RunFeed:
        return LoaderFeed(self._config, self._format, tokenizer, layout, position)

    def evaluation_batches(self, tokenizer: Tokenizer | None, batch_size: int, rows: range) -> Iterator[Rows]:
        return loader.evaluation_batches(
            self._config, tokenizer, batch_size=batch_size, rows=rows, format=self._format
        )

    def sources(self) -> list[Any]:
        if self._config.dataset_type == "synthetic":
            return []
        found = loader.open_sources(self._config, self._evaluation, format=self._format)
        return positions.start(OrderSettings.of(self._config), found, stream_count=1)["sources"]


class RolloutData(StreamedData):
    """The records are examples, of which the objective's `Rollout` makes the batches."""

    def fit(self, objective: Objective) -> tuple[Objective, Mapping[str, Field]]:
        assert objective.rollout
        return objective, objective.rollout.fields

    def open_feed(
        self, tokenizer: Tokenizer | None, layout: BatchLayout, position: Position | None
    ) -> RunFeed:
        return RolloutFeed(self._config, self._objective, tokenizer, layout, position)


def _latent_data(config: Config, objective: Objective, evaluation: bool) -> RunData:
    from maxtrain.training.latent_data import LatentData  # Its libraries would slow the start of every run.

    return LatentData(config, evaluation)


# The formats that bring their own data. A subclass has its own `encode` to be called, and so is streamed.
_BY_FORMAT: dict[type, Callable[[Config, Objective, bool], RunData]] = {LatentFormat: _latent_data}


def data_for(config: Config, objective: Objective, evaluation: bool = False) -> RunData:
    kind = RolloutData if objective.rollout else _BY_FORMAT.get(type(objective.format), StreamedData)
    return kind(config, objective, evaluation)
