"""Attention a tile at a time, in plain JAX: any feature, any head size, any chip.

Each block of queries walks back from its own keys, a tile at a time, and stops where the window
or its documents begin, so masked tiles cost nothing. The backward pass recomputes a tile's
weights from the saved log-sum-exp (Dao et al., 2022), so memory is linear in the length.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from maxtrain.kernels import attention
from maxtrain.kernels.attention import AttentionRequest, Context, Keys, Queries, Segments, Sinks, Values
from maxtrain.kernels.matmul import product

Arrays = tuple[Array, ...]


@dataclass(frozen=True)
class _Tiling:
    """Inside, keys are [batch, kv_heads, length, dim]. A block of queries is [batch, kv_heads, rows, dim],
    where the rows are the block's positions for each query head that shares the kv head."""

    request: AttentionRequest
    block: int  # queries
    tile: int  # keys; at least `block`, so that every query sees something in its first tile

    def dot(self, lhs: Array, lhs_axis: int, rhs: Array, rhs_axis: int) -> Array:
        dimensions = ((lhs_axis,), (rhs_axis,)), ((0, 1), (0, 1))
        dtype = self.request.dtype
        return product(self.request.chip, lhs.astype(dtype), rhs.astype(dtype), dimensions)

    def to_blocks(self, x: Array, kv_heads: int) -> Array:
        batch, length, heads, dim = x.shape
        x = x.reshape(batch, length // self.block, self.block, kv_heads, heads // kv_heads, dim)
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(length // self.block, batch, kv_heads, -1, dim)

    def from_blocks(self, x: Array) -> Array:
        blocks, batch, kv_heads, _, dim = x.shape
        x = x.reshape(blocks, batch, kv_heads, -1, self.block, dim)
        return x.transpose(1, 0, 4, 2, 3, 5).reshape(batch, blocks * self.block, -1, dim)

    def extents(self, first: Array) -> Arrays:
        """For each block, where it ends and its queries' first visible keys."""
        first = first.reshape(len(first), -1, self.block).swapaxes(0, 1)
        return (jnp.arange(len(first)) + 1) * self.block, first

    def walk(self, end: Array, first: Array, length: int, visit: Any, state: Arrays) -> Arrays:
        """Calls `visit(start, visible, state)` for each tile that the block can see."""

        def step(index: Array | int, state: Arrays) -> Arrays:
            stop = end - index * self.tile
            start = jnp.maximum(stop - self.tile, 0)
            keys, queries = start + jnp.arange(self.tile), end - self.block + jnp.arange(self.block)
            visible = (first[..., None] <= keys) & (keys <= jnp.minimum(queries, stop - 1)[:, None])
            return visit(start, visible, state)

        if self.tile >= min(length, (self.request.window or length) + self.block - 1):
            return step(0, state)
        return lax.fori_loop(0, (end - first.min() + self.tile - 1) // self.tile, step, state)

    def keys_at(self, x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.tile, axis=2)

    def add_at(self, total: Array, start: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(total, self.keys_at(total, start) + part, start, axis=2)

    def scores(self, q: Array, k: Array) -> Array:
        return attention.cap(self.dot(q, 3, k, 3) * self.request.scale, self.request.soft_cap)

    def mask(self, scores: Array, visible: Array) -> Array:
        per_head = scores.reshape(*scores.shape[:2], -1, self.block, self.tile)
        return jnp.where(visible[:, None, None], per_head, -jnp.inf).reshape(scores.shape)

    def per_row(self, sinks: Array, kv_heads: int) -> Array:
        return jnp.repeat(sinks.astype(jnp.float32), self.block).reshape(kv_heads, -1, 1)


def _forward(t: _Tiling, q: Array, k: Array, v: Array, first: Array, sinks: Sinks) -> tuple[Array, Any]:
    length, kv_heads = k.shape[1:3]
    keys, values = k.swapaxes(1, 2), v.swapaxes(1, 2)

    def attend_block(block: Arrays) -> Arrays:
        q, end, first = block

        def visit(start: Array, visible: Array, state: Arrays) -> Arrays:
            peak, total, context = state
            scores = t.mask(t.scores(q, t.keys_at(keys, start)), visible)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            context = context * decay + t.dot(weights, 3, t.keys_at(values, start), 2)
            return new_peak, total * decay + weights.sum(-1, keepdims=True), context

        # A sink is a first score that has no value.
        zeros = jnp.zeros((*q.shape[:3], 1))
        state = (zeros - jnp.inf, zeros) if sinks is None else (zeros + t.per_row(sinks, kv_heads), zeros + 1)
        peak, total, context = t.walk(
            end, first, length, visit, (*state, jnp.zeros((*q.shape[:3], v.shape[3])))
        )
        return context / total, peak + jnp.log(total)

    context, log_total = lax.map(attend_block, (t.to_blocks(q, kv_heads), *t.extents(first)))
    context = checkpoint_name(t.from_blocks(context).astype(q.dtype), "context")
    return context, (q, k, v, first, sinks, context, checkpoint_name(log_total[..., 0], "context"))


def _backward(t: _Tiling, saved: Any, d_context: Array) -> tuple[Array | None, ...]:
    q, k, v, first, sinks, context, log_total = saved
    length, kv_heads = k.shape[1:3]
    keys, values, log_total = k.swapaxes(1, 2), v.swapaxes(1, 2), log_total[..., None]
    # The softmax's backward pass needs each row's weighted mean of d_weights, which equals this.
    mean = jnp.sum(d_context.astype(jnp.float32) * context, axis=-1, keepdims=True)
    mean = t.to_blocks(mean, kv_heads)

    def attend_block(d_keys_values: Arrays, block: Arrays) -> tuple[Arrays, Array]:
        q, d_context, log_total, mean, end, first = block

        def visit(start: Array, visible: Array, state: Arrays) -> Arrays:
            d_q, d_keys, d_values = state
            tile = t.keys_at(keys, start)
            scores = t.scores(q, tile)
            weights = jnp.exp(t.mask(scores, visible) - log_total)
            d_scores = weights * (t.dot(d_context, 3, t.keys_at(values, start), 3) - mean) * t.request.scale
            if t.request.soft_cap:
                d_scores *= 1 - (scores / t.request.soft_cap) ** 2
            return (
                d_q + t.dot(d_scores, 3, tile, 2),
                t.add_at(d_keys, start, t.dot(q, 2, d_scores, 2).swapaxes(2, 3)),
                t.add_at(d_values, start, t.dot(d_context, 2, weights, 2).swapaxes(2, 3)),
            )

        d_q, *totals = t.walk(end, first, length, visit, (jnp.zeros(q.shape), *d_keys_values))
        return tuple(totals), d_q

    blocks = t.to_blocks(q, kv_heads), t.to_blocks(d_context, kv_heads), log_total, mean, *t.extents(first)
    (d_keys, d_values), d_q = lax.scan(attend_block, (jnp.zeros(keys.shape), jnp.zeros(values.shape)), blocks)
    d_sinks = None
    if sinks is not None:
        per_row = -jnp.sum(jnp.exp(t.per_row(sinks, kv_heads) - log_total) * mean, axis=(0, 1))
        d_sinks = per_row.reshape(len(sinks), -1).sum(1).astype(sinks.dtype)
    d_k, d_v = d_keys.swapaxes(1, 2).astype(k.dtype), d_values.swapaxes(1, 2).astype(v.dtype)
    return t.from_blocks(d_q).astype(q.dtype), d_k, d_v, None, d_sinks


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(t: _Tiling, q: Array, k: Array, v: Array, first: Array, sinks: Sinks) -> Array:
    return _forward(t, q, k, v, first, sinks)[0]


_attend.defvjp(_forward, _backward)


def _tile_sizes(request: AttentionRequest, length: int) -> tuple[int, int]:
    """A CPU wants a tile's scores in its cache; an accelerator wants few, large steps."""
    block = min(length, 128 if request.chip.platform == "cpu" else 1024)
    if request.window and request.window <= 4 * block:
        return block, request.window + block  # one tile holds all that a block sees
    return block, block


def blockwise(
    request: AttentionRequest,
    q: Queries,
    k: Keys,
    v: Values,
    segments: Segments,
    sinks: Sinks,
    sizes: tuple[int, int] | None = None,
) -> Context:
    length = q.shape[1]
    block, tile = sizes or _tile_sizes(request, length)
    q, k, v = (attention.pad_length(x, block) for x in (q, k, v))
    segments = None if segments is None else attention.pad_length(segments, block)
    first = attention.first_visible(q.shape[1], request.window, segments)
    return _attend(_Tiling(request, block, min(tile, q.shape[1])), q, k, v, first, sinks)[:, :length]


BLOCKWISE = attention.AttentionBackend("blockwise", blockwise, attention.EVERY_FEATURE)
