"""Attention a tile at a time, in plain JAX: any feature, any head size, any chip.

Each block of queries walks back from its own keys, a tile at a time, and stops where the window
or its documents begin, so masked tiles cost nothing. The backward pass recomputes a tile's
weights from the saved log-sum-exp (Dao et al., 2022), so memory is linear in the length.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from maxtrain.kernels import attention
from maxtrain.kernels.attention import AttentionRequest, Context, Keys, Queries, Segments, Sinks, Values
from maxtrain.kernels.matmul import product, settled

Arrays = tuple[Array, ...]


@dataclass(frozen=True)
class _Tiling:
    """Inside, keys are [batch, kv_heads, length, dim]. A block of queries is [batch, kv_heads, rows, dim],
    where the rows are the block's positions for each query head that shares the kv head."""

    request: AttentionRequest
    kv_heads: int
    block: int  # queries
    tile: int  # keys: as many as `block`, or all that a block can see

    def dot(self, lhs: Array, lhs_axis: int, rhs: Array, rhs_axis: int) -> Array:
        dimensions = ((lhs_axis,), (rhs_axis,)), ((0, 1), (0, 1))
        dtype = self.request.dtype
        return product(self.request.chip, lhs.astype(dtype), rhs.astype(dtype), dimensions)

    def move(self, x: Array, *order: int) -> Array:
        return settled(self.request.chip, settled(self.request.chip, x).transpose(order))

    def to_blocks(self, x: Array) -> Array:
        batch, length, heads, dim = x.shape
        x = x.reshape(batch, -1, self.block, self.kv_heads, heads // self.kv_heads, dim)
        return self.move(x, 1, 0, 3, 4, 2, 5).reshape(length // self.block, batch, self.kv_heads, -1, dim)

    def from_blocks(self, x: Array) -> Array:
        blocks, batch, kv_heads, _, dim = x.shape
        x = x.astype(self.request.dtype).reshape(blocks, batch, kv_heads, -1, self.block, dim)
        return self.move(x, 1, 0, 4, 2, 3, 5).reshape(batch, blocks * self.block, -1, dim)

    def spans(self, first: Array, heads: int) -> Arrays:
        """Each row's first and last visible key, as [blocks, batch, 1, rows]."""
        last = jnp.arange(first.shape[1])[None]
        blocks = (x.reshape(len(x), -1, 1, self.block).swapaxes(0, 1) for x in (first, last))
        return tuple(jnp.tile(x, heads // self.kv_heads) for x in blocks)

    def walk(
        self, first: Array, last: Array, visit: Callable[[Array, Arrays], Arrays], state: Arrays
    ) -> Arrays:
        """Calls `visit(start, state)` for each tile that the block sees. Each row sees part of the first."""
        end = last[0, 0, -1] + 1

        def step(index: Array, state: Arrays) -> Arrays:
            return visit(jnp.maximum(end - (index + 1) * self.tile, 0), state)

        return lax.fori_loop(0, (end - first.min() + self.tile - 1) // self.tile, step, state)

    def keys_at(self, x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.tile, axis=2)

    def add_at(self, total: Array, start: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(total, self.keys_at(total, start) + part, start, axis=2)

    def scores(self, lhs: Array, rhs: Array) -> Array:
        return attention.cap(self.dot(lhs, 3, rhs, 3) * self.request.scale, self.request.soft_cap)

    def per_row(self, sinks: Array) -> Array:
        return jnp.repeat(sinks.astype(jnp.float32), self.block).reshape(self.kv_heads, -1)


def _mask(scores: Array, first: Array, keys: Array, last: Array) -> Array:
    return jnp.where((first <= keys) & (keys <= last), scores, -jnp.inf)


def _forward(t: _Tiling, q: Array, k: Array, v: Array, first: Array, sinks: Sinks) -> tuple[Array, Any]:
    keys, values = t.move(k, 0, 2, 1, 3), t.move(v, 0, 2, 1, 3)

    def attend_block(block: Arrays) -> Arrays:
        q, first, last = block

        def visit(start: Array, state: Arrays) -> Arrays:
            peak, total, context = state
            scores = t.scores(q, t.keys_at(keys, start))
            scores = _mask(scores, first[..., None], start + jnp.arange(t.tile), last[..., None])
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            context = context * decay + t.dot(weights, 3, t.keys_at(values, start), 2)
            return new_peak, total * decay + weights.sum(-1, keepdims=True), context

        # A sink is a first score that has no value.
        peak, total = jnp.full((*q.shape[:3], 1), -jnp.inf), jnp.zeros((*q.shape[:3], 1))
        if sinks is not None:
            peak, total = total + t.per_row(sinks)[..., None], total + 1
        state = peak, total, jnp.zeros((*q.shape[:3], v.shape[3]))
        peak, total, context = t.walk(first, last, visit, state)
        return context / total, (peak + jnp.log(total))[..., 0]

    blocks = t.to_blocks(q)
    context, log_total = lax.map(attend_block, (blocks, *t.spans(first, q.shape[2])))
    context = checkpoint_name(t.from_blocks(context), "context")
    return context, (blocks, keys, values, first, sinks, context, checkpoint_name(log_total, "context"))


def _backward(t: _Tiling, saved: Any, d_context: Array) -> tuple[Array | None, ...]:
    """Here a tile is [keys, rows], so that two of the three gradients need no transposition."""
    blocks, keys, values, first, sinks, context, log_total = saved
    heads = context.shape[2]
    # The softmax's backward pass needs each row's weighted mean of d_weights, which equals this.
    terms = settled(t.request.chip, (d_context.astype(jnp.float32) * context).reshape(-1, context.shape[3]))
    mean = t.to_blocks(terms.sum(1).reshape(*context.shape[:3], 1))[..., 0]

    def attend_block(d_keys_values: Arrays, block: Arrays) -> tuple[Arrays, Array]:
        q, d_context, first, last, log_total, mean = block

        def visit(start: Array, state: Arrays) -> Arrays:
            d_q, d_keys, d_values = state
            tile, indices = t.keys_at(keys, start), start + jnp.arange(t.tile)[:, None]
            scores = t.scores(tile, q)
            weights = jnp.exp(
                _mask(scores, first[:, :, None], indices, last[:, :, None]) - log_total[:, :, None]
            )
            d_weights = t.dot(t.keys_at(values, start), 3, d_context, 3)
            d_scores = weights * (d_weights - mean[:, :, None]) * t.request.scale
            if t.request.soft_cap:
                d_scores *= 1 - (scores / t.request.soft_cap) ** 2
            return (
                d_q + t.dot(tile, 2, d_scores, 2),
                t.add_at(d_keys, start, t.dot(d_scores, 3, q, 2)),
                t.add_at(d_values, start, t.dot(weights, 3, d_context, 2)),
            )

        state = jnp.zeros(q.swapaxes(2, 3).shape), *d_keys_values
        d_q, *totals = t.walk(first, last, visit, state)
        return tuple(totals), t.move(d_q, 0, 1, 3, 2)

    inputs = blocks, t.to_blocks(d_context), *t.spans(first, heads), log_total, mean
    totals: Arrays = jnp.zeros(keys.shape), jnp.zeros(values.shape)
    totals, d_q = lax.scan(attend_block, totals, inputs)
    d_k, d_v = (t.move(x.astype(keys.dtype), 0, 2, 1, 3) for x in totals)
    d_sinks = None
    if sinks is not None:
        per_row = -jnp.sum(jnp.exp(t.per_row(sinks) - log_total) * mean, axis=(0, 1))
        d_sinks = per_row.reshape(heads, -1).sum(1).astype(sinks.dtype)
    return t.from_blocks(d_q), d_k, d_v, None, d_sinks


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(t: _Tiling, q: Array, k: Array, v: Array, first: Array, sinks: Sinks) -> Array:
    return _forward(t, q, k, v, first, sinks)[0]


_attend.defvjp(_forward, _backward)


def blockwise(
    request: AttentionRequest,
    q: Queries,
    k: Keys,
    v: Values,
    segments: Segments,
    sinks: Sinks,
    block: int | None = None,
) -> Context:
    length, window = q.shape[1], request.window
    # A CPU wants a tile's scores in its cache; an accelerator wants few, large steps.
    on_cpu = 128 if min(length, window or length) <= 512 else 256
    block = min(length, block or (on_cpu if request.chip.platform == "cpu" else 1024))
    q, k, v, first = attention.in_whole_blocks(block, window, q, k, v, segments)
    tile = min(window + block, q.shape[1]) if window and window <= 4 * block else block
    return _attend(_Tiling(request, k.shape[2], block, tile), q, k, v, first, sinks)[:, :length]


BLOCKWISE = attention.AttentionBackend("blockwise", blockwise, attention.EVERY_FEATURE)
