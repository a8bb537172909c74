"""LayerNorm, and how the noise level steers it and each residual branch. All of it is computed in float32."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from maxtrain.layers.execution import Execution, Hidden
from maxtrain.layers.weights import constant


class Modulation(NamedTuple):
    """For one residual branch. Each is [batch, 1, width]."""

    shift: Array
    scale: Array
    gate: Array

    def before(self, x: Hidden, epsilon: float) -> Hidden:
        """The branch's input."""
        return modulate(x, self.shift, self.scale, epsilon)

    def after(self, x: Hidden, branch: Hidden) -> Hidden:
        """The residual sum."""
        return (x + self.gate * branch.astype(jnp.float32)).astype(x.dtype)


def split_vectors(joined: Array, count: int, run: Execution) -> list[Array]:
    return jnp.split(run.constrain(joined).astype(jnp.float32), count, axis=-1)


def modulations(joined: Array, branches: int, run: Execution) -> list[Modulation]:
    """`joined` has a shift, a scale and a gate for each branch, end to end."""
    return [Modulation(*jnp.split(part, 3, axis=-1)) for part in split_vectors(joined, branches, run)]


def modulate(x: Hidden, shift: Array, scale: Array, epsilon: float) -> Hidden:
    return (standardize(x, epsilon) * (1 + scale) + shift).astype(x.dtype)


def standardize(x: Array, epsilon: float) -> Array:
    x = x.astype(jnp.float32)
    centered = x - jnp.mean(x, axis=-1, keepdims=True)
    return centered * lax.rsqrt(jnp.mean(centered * centered, axis=-1, keepdims=True) + epsilon)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, run: Execution):
        self.epsilon = epsilon
        self.scale = constant(run, (width,), 1)
        self.bias = constant(run, (width,), 0)

    def __call__(self, x: Hidden) -> Hidden:
        scale = self.scale[...].astype(jnp.float32)
        bias = self.bias[...].astype(jnp.float32)
        return (standardize(x, self.epsilon) * scale + bias).astype(x.dtype)
