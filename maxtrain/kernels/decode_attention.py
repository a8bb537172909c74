"""One query per slot against cached keys, a tile at a time, stopping after the last tile in use."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Num

from maxtrain.kernels.attention import AttentionRequest, Sinks, cap


class Stored(NamedTuple):
    """Keys or values. On CPU bfloat16 is held as uint16, or XLA would convert all of it to change a row."""

    values: Num[Array, "slots kv_heads rows dim"]
    scale: Float[Array, "slots heads_or_one rows"] | None = None  # of 8-bit values


def decode_attention(
    request: AttentionRequest,
    queries: Sequence[Float[Array, "slots heads _"]],
    keys: Sequence[Stored],
    values: Stored,
    held: Int[Array, " slots"],
    sinks: Sinks,
) -> Float[Array, "slots heads value_dim"]:
    """Attends to each slot's first `held` rows, at least one. A score is summed over the parts of a key."""
    slots, kv_heads, rows, dim = values.values.shape
    on_cpu = request.chip.platform == "cpu"
    tile, dtype = min(rows, 64 if on_cpu else 512), jnp.float32 if on_cpu else request.dtype
    queries = [q.reshape(slots, kv_heads, -1, q.shape[-1]).astype(dtype) for q in queries]

    def visit(index: Array | int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, context = state
        start = jnp.minimum(index * tile, rows - tile)

        def read(stored: Stored) -> Array:
            x = lax.dynamic_slice_in_dim(stored.values, start, tile, axis=2)
            return (x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x).astype(dtype)

        def scaled(x: Array, stored: Stored) -> Array:
            if stored.scale is None:
                return x
            return x * lax.dynamic_slice_in_dim(stored.scale, start, tile, axis=2)[:, :, None]

        parts = [
            scaled(jnp.einsum("bhqd,bhkd->bhqk", q, read(k), preferred_element_type=jnp.float32), k)
            for q, k in zip(queries, keys, strict=True)
        ]
        row = start + jnp.arange(tile)
        visible = (index * tile <= row) & (row < held[:, None, None, None])
        scores = jnp.where(visible, cap(sum(parts[1:], parts[0]) * request.scale, request.soft_cap), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        seen = scaled(weights, values).astype(dtype)
        part = jnp.einsum("bhqk,bhkd->bhqd", seen, read(values), preferred_element_type=jnp.float32)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), context * decay + part

    # A sink is a first score that has no value.
    zeros = jnp.zeros((*queries[0].shape[:3], 1))
    peak, total = (
        (zeros - jnp.inf, zeros) if sinks is None else (zeros + sinks.reshape(kv_heads, -1, 1), zeros + 1)
    )
    state = peak, total, jnp.zeros((*zeros.shape[:3], dim))
    tiles = (held.max() + tile - 1) // tile
    _, total, context = visit(0, state) if tile == rows else lax.fori_loop(0, tiles, visit, state)
    return (context / total).reshape(slots, -1, dim).astype(request.dtype)
