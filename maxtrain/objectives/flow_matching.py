"""Flow matching: from latents mixed with noise, predict the noise minus the latents."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxtrain.api import Batch, Config, Format, Objective, Sums
from maxtrain.data.latents.format import LatentFormat
from maxtrain.data.latents.sizes import Size
from maxtrain.layers.execution import Execution
from maxtrain.models.diffusion.specs import FLOW_MATCHING
from maxtrain.objectives.noise_levels import NoiseLevels

# These keep the draws apart from each other, and from those of fresh weights and of dropout.
_TRAINING_STREAM = 2**30 + 1
_EVALUATION_STREAM = 2**30 + 2


class FlowMatching(Objective):
    """An example's noise and its level depend on the seed, the step and the example, and on nothing else.

    A feed of your own may declare `noise` or `sigma` fields, which then take the place of those draws.
    """

    name = FLOW_MATCHING

    def __init__(self, config: Config):
        self._latents = LatentFormat(config)
        self.format = self._latents
        self.levels = NoiseLevels.of(config)
        self.guidance: float = config.training_guidance_scale
        self.evaluation_timesteps: tuple[float, ...] = tuple(config.timesteps_list)
        self._seed: int = config.init_weights_seed
        self._step: Array | int = 0
        self._bucket = 0

    @property
    def buckets(self) -> tuple[Size, ...]:
        return self._latents.buckets

    def with_format(self, format: Format) -> Self:
        """A format that is fitted to some data brings its buckets."""
        other = super().with_format(format)
        if isinstance(format, LatentFormat):
            other._latents = format
        return other

    def count(self, batch: Batch) -> Array:
        return jnp.sum(_is_example(batch))

    def at_step(self, step: Array) -> Self:
        other = copy.copy(self)
        other._step = step
        return other

    def room(self, batch: Batch, run: Execution) -> Array:
        """The number of the bucket that the examples are in."""
        return jnp.argmax(jnp.all(batch["size"].max(axis=0) == np.array(self.buckets), axis=1))

    def with_room(self, room: int) -> Self:
        other = copy.copy(self)
        other._bucket = room
        return other

    def describe_room(self, room: int) -> str:
        return f"examples of {self._latents.geometry.in_pixels(self.buckets[room])}"

    def token_shape(self, room: int) -> tuple[int, ...]:
        return (self._latents.spec.tokens(self.buckets[room]),)

    def loss(
        self, models: Mapping[str, Any], batch: Batch, key: Array | None, count: Array
    ) -> tuple[Array, Sums]:
        model = models["model"]
        if key is None:
            return self._fixed_loss(model, batch, count)
        stream = jax.random.fold_in(self._stream(_TRAINING_STREAM), self._step)
        sigma, noise = self.draws(stream, batch)
        dropout_key = key if model.run.dropout_rate else None
        errors = self.errors(model, batch, sigma, noise, dropout_key)
        return jnp.sum(self.levels.weight(sigma) * errors) / count, {}

    def draws(self, stream: Array, batch: Batch) -> tuple[Array, Array]:
        """Each example's noise level and noise."""
        shape = self._unpadded(batch["latents"]).shape[1:]

        def of_example(example: Array) -> tuple[Array, Array]:
            level_key, noise_key = jax.random.split(jax.random.fold_in(stream, example))
            return self.levels.draw(level_key), jax.random.normal(noise_key, shape)

        sigma, noise = jax.vmap(of_example)(batch["example"])
        return batch.get("sigma", sigma), self._unpadded(batch.get("noise", noise))

    def errors(
        self, model: Any, batch: Batch, sigma: Array, noise: Array, dropout_key: Array | None = None
    ) -> Array:
        """Each example's mean squared error; 0 for a row of padding."""
        latents = self._unpadded(batch["latents"])
        level = sigma.reshape(-1, 1, 1, 1, 1)
        noisy = (1 - level) * latents + level * noise
        guidance = jnp.full(sigma.shape, self.guidance)
        velocity = model.velocity(noisy, sigma, batch["text"], batch.get("pooled"), guidance, dropout_key)
        return jnp.mean(jnp.square(velocity - (noise - latents)), axis=(1, 2, 3, 4)) * _is_example(batch)

    def _fixed_loss(self, model: Any, batch: Batch, count: Array) -> tuple[Array, Sums]:
        """Unweighted, and with the same noise at every evaluation, so that any two can be compared."""
        sigma, noise = self.draws(self._stream(_EVALUATION_STREAM), batch)
        if "sigma" in batch:
            return jnp.sum(self.errors(model, batch, sigma, noise)) / count, {}

        def at_timestep(timestep: Array) -> Array:
            return jnp.sum(self.errors(model, batch, jnp.full_like(sigma, timestep / 1000), noise)) / count

        losses = lax.map(at_timestep, jnp.array(self.evaluation_timesteps, jnp.float32))
        names = [f"loss_at_{timestep:g}" for timestep in self.evaluation_timesteps]
        return losses.mean(), dict(zip(names, losses, strict=True))

    def _stream(self, number: int) -> Array:
        return jax.random.fold_in(jax.random.key(self._seed), number)

    def _unpadded(self, latents: Array) -> Array:
        frames, rows, columns = self.buckets[self._bucket]
        return latents[:, :, :frames, :rows, :columns]


def _is_example(batch: Batch) -> Array:
    return batch["size"][:, 0] > 0
