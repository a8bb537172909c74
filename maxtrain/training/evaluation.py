"""The objective's loss over the evaluation data, with everything in it counted once."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from maxtrain.api import Batch, Config, Field, Objective, Weights
from maxtrain.config.building import blueprint_for, evaluation_rows
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.errors import DataError
from maxtrain.runtime import process
from maxtrain.runtime.mesh import sharding
from maxtrain.training.batches import BatchLayout, microbatch_of
from maxtrain.training.companions import Companions
from maxtrain.training.data import data_for
from maxtrain.training.feeds import Rows, unless_padding
from maxtrain.training.prefetch import Prefetcher, Ready

DOCUMENTS = {"documents": Field(())}  # how many begin in each row


class CutShort(Exception):
    """Some process asked to stop during an evaluation. All of them raise this at the same batch."""


class Evaluator:
    def __init__(self, config: Config, mesh: Mesh, objective: Objective, companions: Companions):
        self._config = config
        self.data = data_for(config, objective, evaluation=True)
        fields = (objective.rollout or objective.format).fields
        if not config.dry_run:
            objective, fields = self.data.fit(objective)
        self.objective = objective
        self._companions = companions
        self.blueprint = blueprint_for(config, mesh)
        self.batch = BatchLayout(mesh, {**fields, **DOCUMENTS}, self._batch_size(mesh))
        self._limit = config.eval_steps if config.eval_steps > 0 else None
        self._prefetcher = Prefetcher(self.batch, objective, self.blueprint.run)
        self._sums = jax.jit(self._sums_of_batch, static_argnums=3, out_shardings=sharding(mesh, ()))

    def check_data(self, tokenizer: Tokenizer | None) -> None:
        """Reads one batch, so that a mistake shows now and not at the first evaluation."""
        if not list(self._batches(tokenizer, limit=1)):
            raise self._empty()

    def __call__(
        self,
        weights: Weights,
        companions: dict[str, Weights],
        tokenizer: Tokenizer | None,
        wants_stop: Callable[[], bool] = lambda: False,
    ) -> dict[str, Any]:
        is_hidden = None if process.is_leader() else True  # None shows it on a terminal only
        batches = self._batches(tokenizer, self._limit, wants_stop)
        totals: Any = None
        running: Any = None
        for ready in tqdm(batches, "evaluating", self._limit, leave=False, unit="batch", disable=is_hidden):
            previous, running = running, self._sums(weights, companions, ready.batch, ready.room)
            totals = _add(totals, previous)  # while this batch runs
        totals = _add(totals, running)
        if not totals or not totals["count"]:
            raise self._empty()
        means = jax.tree.map(lambda total: total / totals["count"], totals["sums"])
        scores = self.objective.evaluation(float(totals["loss"] / totals["count"]), means)
        return scores | {"targets": totals["targets"].item(), "documents": totals["documents"].item()}

    def _batch_size(self, mesh: Mesh) -> int:
        return evaluation_rows(self._config, mesh)

    def _local_rows(self, tokenizer: Tokenizer | None) -> Iterator[Rows]:
        """This process's rows of each batch."""
        return self.data.evaluation_batches(tokenizer, self.batch.size, self.batch.local_rows)

    def _batches(
        self, tokenizer: Tokenizer | None, limit: int | None, wants_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Ready]:
        local = self._local_rows(tokenizer)
        self._prefetcher.start(lambda: (unless_padding(next(local, None)), None))
        for number in itertools.count(1):
            ready = self._prefetcher.take(read_ahead=number != limit, stop=wants_stop())
            if ready and ready.stop:
                raise CutShort
            if ready:
                yield ready
            if not ready or number == limit:
                return

    def _sums_of_batch(
        self, weights: Weights, companions: dict[str, Weights], batch: Batch, room: int
    ) -> dict[str, Any]:
        rows = microbatch_of(batch, 0)
        documents = rows.pop("documents").sum()
        models = {
            "model": self.blueprint.bind(weights),
            **self._companions.bind(companions, self.blueprint, weights),
        }
        loss, sums = self.objective.with_room(room).loss(models, rows, None, jnp.ones((), jnp.int32))
        counts = {"count": self.objective.count(rows), "targets": self.objective.targets(rows)}
        return {"loss": loss, "sums": sums, "documents": documents, **counts}

    def _empty(self) -> DataError:
        return DataError(f"There is nothing to predict in {self.data.describe()}.")


def _add(totals: Any, on_devices: Any) -> Any:
    """Adds on the host, in 64 bits. None is nothing."""
    if on_devices is None:
        return totals

    def widen(x: np.ndarray) -> np.ndarray:
        return x.astype(np.int64 if np.issubdtype(x.dtype, np.integer) else np.float64)

    values = jax.tree.map(widen, jax.device_get(on_devices))
    return values if totals is None else jax.tree.map(np.add, totals, values)
