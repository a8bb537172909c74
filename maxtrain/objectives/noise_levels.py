"""How flow matching draws a noise level, and how much the loss at each level counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from maxtrain.settings import Settings

_LEAST_SIGMA = 1e-3  # the lowest of diffusers' 1,000 levels, where `inverse_square` stops growing
# The mean of exp(-2 (sigma - 1/2)^2) - exp(-1/2) over [0, 1], times this, is 1.14: MaxDiffusion's scale.
_BELL_SCALE = 4.56

WEIGHTINGS: dict[str, Callable[[Array], Array]] = {
    "none": jnp.ones_like,
    "bell": lambda sigma: _BELL_SCALE * (jnp.exp(-2 * (sigma - 0.5) ** 2) - math.exp(-0.5)),
    "inverse_square": lambda sigma: jnp.maximum(sigma, _LEAST_SIGMA) ** -2,
    "cosmap": lambda sigma: 2 / (math.pi * (1 - 2 * sigma + 2 * sigma**2)),
}


@dataclass(frozen=True)
class NoiseLevels(Settings):
    noise_distribution: str
    logit_mean: float
    logit_std: float
    noise_shift: float
    loss_weighting: str

    def draw(self, key: Array) -> Array:
        if self.noise_distribution == "logit_normal":
            sigma = jax.nn.sigmoid(self.logit_mean + self.logit_std * jax.random.normal(key))
        else:
            sigma = jax.random.uniform(key)
        return self.noise_shift * sigma / (1 + (self.noise_shift - 1) * sigma)

    def weight(self, sigma: Array) -> Array:
        return WEIGHTINGS[self.loss_weighting](sigma)
