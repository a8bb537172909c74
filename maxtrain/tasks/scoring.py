"""The log-probabilities of continuations, computed in packed batches."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from maxtrain.api import Batch, Config, Weights
from maxtrain.config import values
from maxtrain.config.building import blueprint_for, evaluation_rows
from maxtrain.errors import ConfigError, Diverged
from maxtrain.layers.execution import Tokens
from maxtrain.layers.specs import ModelSpec
from maxtrain.models.blueprint import Blueprint
from maxtrain.objectives.heads import token_scores
from maxtrain.runtime.mesh import filled_batch, sharding
from maxtrain.tasks import packing
from maxtrain.tasks.progress import progress_bar
from maxtrain.tasks.requests import Continuation, Score

_SHORTEST_ROW = 128  # Attention kernels work in tiles of this size.


class Scorer:
    """A batch has at most `rows` x `length` tokens. Its shape follows from the continuations alone.

    So one call compiles one program, and the same call with other weights compiles none.
    Every process passes the same continuations, and gets all the scores.
    """

    def __init__(self, blueprint: Blueprint, rows: int, length: int):
        self.blueprint = blueprint
        self.mesh = blueprint.run.mesh
        self.rows = rows
        self._length = length
        self._score_batch = jax.jit(self._scores_of, out_shardings=sharding(self.mesh, ()))

    def activation_bytes(self) -> int:
        """An estimate for one device, and the largest batch."""
        shape = self.rows, self._length
        tokens = math.prod(sharding(self.mesh, shape, ("batch", "length")).shard_shape(shape))
        return self.blueprint.spec.activation_bytes(self.blueprint.run, tokens, self._length, False)

    def __call__(
        self, weights: Weights, continuations: Sequence[Continuation], poll: Callable[[], None]
    ) -> list[Score]:
        """`poll` is called once a batch, and may raise to end the work."""
        if not continuations:
            return []
        segments = packing.segments_of(continuations)
        length = self._row_length(segments)
        rows = packing.pack(segments, length)
        batch_size = self._batch_size(len(rows))

        totals = np.zeros(len(continuations), np.float64)
        is_greedy = np.ones(len(continuations), bool)
        for first in progress_bar(range(0, len(rows), batch_size), desc="scoring", unit="batch"):
            poll()
            arrays = packing.to_arrays(rows[first : first + batch_size], (batch_size, length))
            log_probs, is_likeliest = jax.device_get(self._score_batch(weights, self._to_devices(arrays)))
            wanted = arrays["owners"] != packing.NO_OWNER
            owners = arrays["owners"][wanted]
            np.add.at(totals, owners, log_probs[wanted])
            np.logical_and.at(is_greedy, owners, is_likeliest[wanted])
        if not np.isfinite(totals).all():
            raise Diverged("The logits are not finite. Check the weights, or try dtype=float32.")
        return list(map(Score, totals.tolist(), is_greedy.tolist()))

    def _row_length(self, segments: Sequence[packing.Segment]) -> int:
        """The full length, or a shorter power of two if one batch then still holds about everything."""
        sizes = [segment.size for segment in segments]
        needed = max(_SHORTEST_ROW, *sizes, sum(sizes) / self.rows)
        return min(2 ** math.ceil(math.log2(needed)), self._length)

    def _batch_size(self, row_count: int) -> int:
        """Spreads the rows evenly over the fewest batches, each of which still splits over the devices."""
        batches = math.ceil(row_count / self.rows)
        return filled_batch(self.mesh, self.rows, math.ceil(row_count / batches))

    def _to_devices(self, arrays: dict[str, np.ndarray]) -> Batch:
        def place(array: np.ndarray) -> Array:
            split = sharding(self.mesh, array.shape, ("batch", "length"))
            return jax.make_array_from_callback(array.shape, split, lambda index: array[index])

        return {name: place(array) for name, array in arrays.items()}

    def _scores_of(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        model = self.blueprint.bind(weights)
        segment_ids = batch["segment_ids"]
        hidden, _ = model.hidden(batch["inputs"], Tokens(batch["positions"], segment_ids, segment_ids != 0))
        hidden = model.run.constrain(jnp.take_along_axis(hidden, batch["sources"][..., None], axis=1))
        return token_scores(model, hidden, batch["targets"], batch["owners"] != packing.NO_OWNER)


def scorer_for(config: Config, mesh: Mesh) -> Scorer:
    """Experts drop no token here, or a request's score would depend on the others in its row."""
    blueprint = blueprint_for(values.replaced(config, {"capacity_factor": -1.0}), mesh)
    if not isinstance(blueprint.spec, ModelSpec):
        raise ConfigError(f"tasks need a language model, which decoder_block={config.decoder_block} is not.")
    return Scorer(blueprint, evaluation_rows(config, mesh), config.max_target_length)
