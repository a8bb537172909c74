"""What a diffusion block is told: the noise level, the positions and the text."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from maxtrain.layers.diffusion.positions import Rotation
from maxtrain.layers.execution import Execution, Hidden
from maxtrain.layers.linear import Float32Linear, PlainLinear

_LONGEST_PERIOD = 10_000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conditioning:
    """The context of a stack of diffusion blocks."""

    vector: Float[Array, "batch 1 features"]  # from which each block makes its modulation
    rotation: Rotation
    text: Hidden | None = None  # for cross-attention
    dropout_key: Array | None = None

    def for_layer(self, layer: Array | int) -> Self:
        """Gives each layer its own random draws."""
        if self.dropout_key is None:
            return self
        return replace(self, dropout_key=jax.random.fold_in(self.dropout_key, layer))


def sinusoids(timestep: Float[Array, " batch"], size: int) -> Float[Array, "batch 1 size"]:
    """Cosines and then sines of a timestep from 0 to 1,000."""
    half = size // 2
    frequencies = jnp.exp(-np.log(_LONGEST_PERIOD) * np.arange(half, dtype=np.float32) / half)
    angles = timestep.astype(jnp.float32)[:, None, None] * frequencies
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)


class Embedder(nnx.Module):
    """Two projections with an activation between them, which bring an input to the model's width."""

    def __init__(
        self,
        inputs: int,
        width: int,
        run: Execution,
        rngs: nnx.Rngs,
        activation: Callable[[Array], Array] = jax.nn.silu,
        linear: type[PlainLinear] = Float32Linear,
    ):
        self.activation = activation
        self.first = linear((inputs, width), ("embed", "mlp"), run, rngs, bias=True)
        self.second = linear((width, width), ("mlp", "embed"), run, rngs, bias=True)

    def __call__(self, x: Array) -> Array:
        return self.second(self.activation(self.first(x)))
