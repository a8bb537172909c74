"""Feeds a run whose objective has a `Rollout`, which makes each round of batches with the current weights.

A checkpoint holds the position of the examples. In the middle of a round it also holds the round itself,
under `round`, because the weights that made it are gone.
"""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxtrain.api import Config, Objective, Round, TrainState
from maxtrain.data.loader import TrainingData
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.errors import DataError
from maxtrain.runtime import process
from maxtrain.training.batches import BatchLayout
from maxtrain.training.callbacks.chain import Essential
from maxtrain.training.feeds import Position, Rows, refuse_own_feeds

FIGURES = "rl/"  # what a round's figures begin with in a row of metrics


def real_examples(batch: Rows) -> Rows | None:
    """The batch without the zeros that lie past the end of the data. None if nothing else is left."""
    is_real = np.any([values.reshape(len(values), -1).astype(bool).any(1) for values in batch.values()], 0)
    return {name: values[is_real] for name, values in batch.items()} if is_real.any() else None


def local_share(rows: Rows, layout: BatchLayout, first: int = 0) -> Rows:
    """This process's part of the batch that begins at row `first`, filled up with rows of zeros."""
    share = layout.padding()
    for name, values in share.items():
        given = rows[name][first + layout.local_rows.start : first + layout.local_rows.stop]
        values[: len(given)] = given
    return share


class RolloutFeed(Essential):
    """A `RunFeed`. It is a callback too, which is how it gets the weights and adds to each step's row."""

    read_ahead = False

    def __init__(
        self,
        config: Config,
        objective: Objective,
        tokenizer: Tokenizer | None,
        layout: BatchLayout,
        position: Position | None,
    ):
        refuse_own_feeds(position)
        assert objective.rollout
        self._rollout = objective.rollout
        self._rollout.start(layout.mesh, tokenizer)
        self._layout = layout
        self._data = TrainingData(
            config,
            tokenizer,
            batch_size=self._rollout.examples,
            rows=range(self._rollout.examples),
            position=position and {key: position[key] for key in position if key != "round"},
            format=objective.format,
        )
        self._position = self._data.position()  # just after the examples of the latest round
        self._peeked: list[Rows | None] = []
        self._step = 0  # that the next batch is for
        self._steps_taken = 0  # on the latest round
        self._round: Round | None = None  # until its last step has been taken
        self._packed_rows = ""
        self.latest = Round({}, {}, [])
        if position and "round" in position:
            self._restore(position["round"])

    def read(self) -> tuple[Rows | None, Any]:
        if self._round is None:
            examples = self._peek()
            if examples is None:
                return None, self._position
            self._peeked.clear()
            self._position = self._data.position()
            self._round = self._rollout.play(examples, self._step, training=True)
            self._steps_taken = 0
            self._packed_rows = ""
        current = self._round
        self.latest = current._replace(samples=[]) if self._steps_taken else current
        self._steps_taken += 1
        if self._steps_taken == self._rollout.steps:
            self._round = None
        return local_share(current.rows, self._layout), self._position | self._unfinished_round()

    def has_ended(self) -> bool:
        try:
            return self._round is None and self._peek() is None
        except DataError:  # `read` meets it again, once this step is safe.
            return False

    def estimate_batches_left(self) -> int | None:
        rounds = self._data.estimate_batches()
        if rounds is None:
            return None
        unfinished = self._rollout.steps - self._steps_taken if self._round else 0
        return (rounds - self._position["batches"]) * self._rollout.steps + unfinished

    def to_store(self, positions: list[Any]) -> Position:
        return positions[0]  # Every process reads all the examples.

    def sources(self) -> list[Any]:
        return self._position["sources"]

    def close(self) -> None:
        self._data.close()

    def on_start(self, step: int, state: TrainState) -> None:
        self._prepare(step, state)

    def wants_state(self, step: int) -> bool:
        return True

    def measure(self, step: int, state: TrainState) -> dict[str, float]:
        return {FIGURES + name: value for name, value in self.latest.figures.items()}

    def on_state(self, step: int, state: TrainState, position: Any) -> None:
        self._prepare(step + 1, state)

    def _prepare(self, step: int, state: TrainState) -> None:
        self._step = step
        if self._round is None:
            self._rollout.load(state.weights)

    def _peek(self) -> Rows | None:
        """The examples of the next round."""
        if not self._peeked:
            self._peeked.append(real_examples(next(self._data)))
        return self._peeked[0]

    def _unfinished_round(self) -> Position:
        if self._round is None:
            return {}
        self._packed_rows = self._packed_rows or _pack(self._round.rows)
        stored = {"steps_taken": self._steps_taken, "rows": self._packed_rows, "figures": self._round.figures}
        return {"round": stored}

    def _restore(self, stored: Mapping[str, Any]) -> None:
        rows = _unpack(stored["rows"])
        fits = all(
            name in rows and rows[name].shape[1:] == field.shape and len(rows[name]) <= self._layout.size
            for name, field in self._rollout.fields.items()
        )
        if fits and stored["steps_taken"] < self._rollout.steps:
            self._round = Round(rows, stored["figures"], samples=[])
            self._steps_taken = stored["steps_taken"]
        else:
            process.warn("The run was saved within a round that does not suit these keys. A new one begins.")


def _pack(rows: Rows) -> str:
    """The arrays as text, which a JSON position can hold."""
    file = io.BytesIO()
    np.savez_compressed(file, **rows)  # type: ignore[arg-type]
    return base64.b64encode(file.getvalue()).decode()


def _unpack(text: str) -> Rows:
    with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as arrays:
        return dict(arrays)
