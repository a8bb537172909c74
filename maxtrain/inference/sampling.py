"""Chooses the next token."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from maxtrain.settings import Settings

NOT_FINITE = -1  # chosen when the logits are NaN or infinite

# From each slot's logits, seed and position to its next token. It is traced into the engine's programs.
Sample = Callable[[Array, Array, Array], Array]


@dataclass(frozen=True)
class Sampler(Settings):
    """The `Sample` that the keys describe."""

    decode_sampling_strategy: str
    decode_sampling_temperature: float
    decode_sampling_top_k: int
    decode_sampling_nucleus_p: float

    def __call__(
        self,
        logits: Float[Array, "slots vocab"],
        seeds: UInt32[Array, "slots 2"],
        positions: Int[Array, " slots"],
        allowed: Bool[np.ndarray, " vocab"] | None = None,
    ) -> Int[Array, " slots"]:
        """A draw depends on its own seed and position alone, and so on neither the slot nor the batch."""
        is_finite = jnp.isfinite(logits.sum(-1))
        if allowed is not None:
            logits = jnp.where(allowed, logits, -jnp.inf)
        if self.decode_sampling_strategy == "greedy" or not self.decode_sampling_temperature:
            tokens = _argmax(logits)
        else:
            tokens = jax.vmap(self._draw)(logits, seeds, positions)
        return jnp.where(is_finite, tokens, NOT_FINITE)

    def _draw(self, logits: Array, seed: Array, position: Array) -> Array:
        """The temperature comes first, then top-k, and then the nucleus of what is left."""
        strategy = self.decode_sampling_strategy
        is_composite = strategy == "composite"
        uses_top_k = strategy == "topk" or (is_composite and self.decode_sampling_top_k > 0)
        uses_nucleus = strategy == "nucleus" or (is_composite and 0 < self.decode_sampling_nucleus_p < 1)
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        logits = logits / self.decode_sampling_temperature
        if not (uses_top_k or uses_nucleus):
            return jax.random.categorical(key, logits)
        count = min(self.decode_sampling_top_k, len(logits)) if uses_top_k else len(logits)
        best, tokens = lax.top_k(logits, count)
        if uses_nucleus:
            probabilities = jax.nn.softmax(best)
            mass_before = jnp.cumsum(probabilities) - probabilities
            best = jnp.where(mass_before < self.decode_sampling_nucleus_p, best, -jnp.inf)
        return tokens[jax.random.categorical(key, best)]


def log_probs_of(
    logits: Float[Array, "slots vocab"], tokens: Int[Array, " slots"], temperature: float
) -> Float[Array, " slots"]:
    """Over the whole vocabulary, as training takes them: before top-k or a nucleus narrows the choice."""
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32) / temperature)
    return jnp.take_along_axis(log_probs, tokens[:, None], axis=1)[:, 0]


def _argmax(logits: Float[Array, "slots vocab"]) -> Int[Array, " slots"]:
    """In a form that XLA vectorizes on CPU."""
    vocab = logits.shape[1]
    return jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(vocab), vocab).min(-1)
