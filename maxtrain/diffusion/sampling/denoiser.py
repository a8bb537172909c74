"""Runs the transformer on the mesh, from a request's noise to clean latents. All processes take part."""

import math
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtrain.api import Weights
from maxtrain.diffusion.encoders.interface import Autoencoder, EncodedText, Latents
from maxtrain.diffusion.sampling.pictures import Clip
from maxtrain.diffusion.sampling.request import Request, Texts
from maxtrain.errors import Diverged, first_few
from maxtrain.models.blueprint import Blueprint
from maxtrain.runtime.mesh import filled_batch, sharding


class Denoiser:
    """One compiled program serves every batch, step and pass."""

    def __init__(self, blueprint: Blueprint, request: Request, per_device_batch_size: float):
        self._blueprint = blueprint
        self._request = request
        self._mesh = blueprint.run.mesh
        self._rows = filled_batch(
            self._mesh, math.ceil(per_device_batch_size * self._mesh.size), request.count
        )
        self._velocity = jax.jit(self._velocity_of, out_shardings=sharding(self._mesh, ()))

    @property
    def steps(self) -> int:
        """Those of all batches."""
        return math.ceil(self._request.count / self._rows) * len(self._request.levels)

    def activation_bytes(self) -> int:
        length = self._request.spec.tokens(self._request.size)
        shape = (self._rows, length)
        tokens = math.prod(sharding(self._mesh, shape, ("batch", "length")).shard_shape(shape))
        return self._request.spec.activation_bytes(self._blueprint.run, tokens, length, training=False)

    def __call__(self, weights: Weights, texts: Texts, after_step: Callable[[], object]) -> Latents:
        """Every sample's latents. Raises `Diverged` at the first step that is not finite."""
        count = self._request.count
        batches = []
        for first in range(0, count, self._rows):
            numbers = np.minimum(np.arange(first, first + self._rows), count - 1)  # The last fills the batch.
            batches.append(self._denoise(weights, texts, numbers, after_step))
        return np.concatenate(batches)[:count]

    def _denoise(
        self, weights: Weights, texts: Texts, numbers: np.ndarray, after_step: Callable[[], object]
    ) -> Latents:
        request = self._request
        prompts = self._rows_of(texts.prompts, numbers // request.per_prompt)
        negative = self._rows_of(texts.negative, np.zeros_like(numbers)) if texts.negative else None
        guidance = self._placed(np.full(self._rows, request.guidance))

        def velocity(x: Latents, sigma: float) -> Latents:
            inputs = weights, self._placed(x), self._placed(np.full(self._rows, sigma)), guidance
            result = np.asarray(self._velocity(*inputs, prompts))
            if negative:
                unprompted = np.asarray(self._velocity(*inputs, negative))
                result = unprompted + request.second_pass_scale * (result - unprompted)
            if not np.isfinite(result).all():
                raise Diverged(
                    f"The model's output is not finite at noise level {sigma:.3f}. {_cause(weights)}"
                )
            after_step()
            return result

        noise = np.stack([request.noise(number) for number in numbers])
        with np.errstate(over="ignore", invalid="ignore"):
            return request.solve(velocity, noise, request.levels).astype(np.float32)

    def _velocity_of(
        self, weights: Weights, latents: Array, sigma: Array, guidance: Array, prompts: EncodedText
    ) -> Array:
        return self._blueprint.bind(weights).velocity(latents, sigma, prompts.text, prompts.pooled, guidance)

    def _rows_of(self, encoded: EncodedText, rows: np.ndarray) -> EncodedText:
        return jax.tree.map(lambda values: self._placed(values[rows]), encoded)

    def _placed(self, rows: np.ndarray) -> Array:
        values = rows.astype(np.float32)
        split = sharding(self._mesh, values.shape[:1], ("batch",))
        return jax.make_array_from_callback(values.shape, split, lambda index: values[index])


def decoded(autoencoder: Autoencoder, latents: Iterable[np.ndarray]) -> Iterator[Clip]:
    """One sample at a time, since decoding takes much memory. Raises `Diverged`."""
    for number, sample in enumerate(latents):
        pixels = autoencoder.decode(sample[None])[0]
        if not np.isfinite(pixels).all():
            raise Diverged(
                f"The pixels of sample {number} are not finite. The autoencoder's weights may be damaged, "
                f"or the latents too large: they reach {np.abs(sample).max():.3g}."
            )
        yield np.clip(pixels / 2 + 0.5, 0, 1)


def _cause(weights: Weights) -> str:
    is_finite = jax.jit(lambda weights: {name: jnp.isfinite(x).all() for name, x in weights.items()})(weights)
    if damaged := [name for name in is_finite if not is_finite[name]]:
        return f"Nor are these weights: {first_few(damaged, 3)}. Use an earlier checkpoint."
    return "The weights are, so it overflowed. Try less guidance, or no quantization."
