"""Evaluates an objective that has a `Rollout`, on rounds that it makes from the held-out examples."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh

from maxtrain.api import Config, Objective, Weights
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.runtime.mesh import filled_batch
from maxtrain.training.companions import Companions
from maxtrain.training.evaluation import Evaluator
from maxtrain.training.feeds import Rows
from maxtrain.training.rollouts import local_share, real_examples


def evaluator_for(config: Config, mesh: Mesh, objective: Objective, companions: Companions) -> Evaluator:
    kind = RolloutEvaluator if objective.rollout else Evaluator
    return kind(config, mesh, objective, companions)


class RolloutEvaluator(Evaluator):
    """Beside the loss it gives the rounds' figures, each as a mean over the examples."""

    def __init__(self, config: Config, mesh: Mesh, objective: Objective, companions: Companions):
        assert objective.rollout
        self._rollout = objective.rollout
        super().__init__(config, mesh, objective, companions)
        rounds = config.eval_steps if config.eval_steps > 0 else config.num_test_batches
        self._rounds = rounds if rounds > 0 else None
        self._limit = None  # A round may be several batches.
        self._figures: dict[str, list[float]] = {}  # a round's value, once for each of its examples

    def check_data(self, tokenizer: Tokenizer | None) -> None:
        if next(self._examples(tokenizer), None) is None:
            raise self._empty()
        self._rollout.start(self.batch.mesh, tokenizer)

    def __call__(
        self,
        weights: Weights,
        companions: dict[str, Weights],
        tokenizer: Tokenizer | None,
        wants_stop: Callable[[], bool] = lambda: False,
    ) -> dict[str, Any]:
        self._rollout.load(weights)
        self._figures = collections.defaultdict(list)
        scores = super().__call__(weights, companions, tokenizer, wants_stop)
        return scores | {name: float(np.mean(values)) for name, values in self._figures.items()}

    def _batch_size(self, mesh: Mesh) -> int:
        return filled_batch(mesh, super()._batch_size(mesh), self._rollout.rows)

    def _local_rows(self, tokenizer: Tokenizer | None) -> Iterator[Rows]:
        for number, examples in enumerate(self._examples(tokenizer)):
            made = self._rollout.play(examples, number, training=False)
            example_count = _length(examples)
            for name, value in made.figures.items():
                self._figures[name] += [value] * example_count
            documents = np.zeros(_length(made.rows), np.int32)
            documents[0] = example_count
            for first in range(0, len(documents), self.batch.size):
                yield local_share({**made.rows, "documents": documents}, self.batch, first)

    def _examples(self, tokenizer: Tokenizer | None) -> Iterator[Rows]:
        size = self._rollout.examples
        format = self.objective.format
        batches = self.data.evaluation_batches(tokenizer, size, range(size))
        for batch in itertools.islice(batches, self._rounds):
            if examples := real_examples({name: batch[name] for name in format.fields}):
                yield examples


def _length(rows: Rows) -> int:
    return len(next(iter(rows.values())))
