"""The norms of a diffusion block, and how the noise level steers them and each residual branch."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxtrain.layers.execution import Execution, Hidden
from maxtrain.layers.weights import constant


class Modulation(NamedTuple):
    """For one residual branch. Each vector is [batch, 1, width]."""

    run: Execution
    shift: Array
    scale: Array
    gate: Array

    def before(self, x: Hidden, epsilon: float) -> Hidden:
        """The branch's input."""
        return modulate(x, self.shift, self.scale, epsilon, self.run)

    def after(self, x: Hidden, branch: Hidden) -> Hidden:
        """The residual sum."""
        return self.run.kernels.tokenwise.gated_sum(x, self.gate, branch)


def split_vectors(joined: Array, count: int, run: Execution) -> list[Array]:
    return jnp.split(run.constrain(joined).astype(jnp.float32), count, axis=-1)


def modulations(joined: Array, branches: int, run: Execution) -> list[Modulation]:
    """`joined` has a shift, a scale and a gate for each branch, end to end."""
    return [Modulation(run, *jnp.split(part, 3, axis=-1)) for part in split_vectors(joined, branches, run)]


def modulate(x: Hidden, shift: Array, scale: Array, epsilon: float, run: Execution) -> Hidden:
    return run.kernels.tokenwise.layer_norm(x, 1 + scale, shift, epsilon)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, run: Execution):
        self.epsilon = epsilon
        self.run = run
        self.scale = constant(run, (width,), 1)
        self.bias = constant(run, (width,), 0)

    def __call__(self, x: Hidden) -> Hidden:
        scale = self.scale[...].astype(jnp.float32)
        bias = self.bias[...].astype(jnp.float32)
        return self.run.kernels.tokenwise.layer_norm(x, scale, bias, self.epsilon)


class HeadNorm(nnx.Module):
    """The RMSNorm of queries or keys."""

    def __init__(self, width: int, epsilon: float, run: Execution):
        self.epsilon = epsilon
        self.run = run
        self.scale = constant(run, (width,), 1)

    def __call__(self, x: Array) -> Array:
        return self.run.kernels.tokenwise.rms_norm(x, self.scale[...].astype(jnp.float32), self.epsilon)
