"""Chooses the next token."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt32
from ml_collections import FrozenConfigDict

NOT_FINITE = -1  # chosen when the logits are NaN or infinite


def sample(
    config: FrozenConfigDict,
    logits: Float[Array, "slots vocab"],
    seeds: UInt32[Array, "slots 2"],
    positions: Int[Array, " slots"],
) -> Int[Array, " slots"]:
    """A draw depends on its own seed and position alone, and so on neither the slot nor the batch."""
    strategy, temperature = config.decode_sampling_strategy, config.decode_sampling_temperature

    def draw(logits: Array, seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        if strategy == "weighted":
            return jax.random.categorical(key, logits / temperature)
        count = min(config.decode_sampling_top_k, len(logits)) if strategy == "topk" else len(logits)
        best, tokens = lax.top_k(logits / temperature, count)
        if strategy == "nucleus":
            probabilities = jax.nn.softmax(best)
            before = jnp.cumsum(probabilities) - probabilities
            best = jnp.where(before < config.decode_sampling_nucleus_p, best, -jnp.inf)
        return tokens[jax.random.categorical(key, best)]

    if strategy == "greedy" or not temperature:  # argmax, in a form that XLA vectorizes on CPU
        vocab = logits.shape[1]
        tokens = jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(vocab), vocab).min(-1)
    else:
        tokens = jax.vmap(draw)(logits, seeds, positions)
    return jnp.where(jnp.isfinite(logits.sum(-1)), tokens, NOT_FINITE)
