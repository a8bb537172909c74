"""What is asked of an attention back end, and the reference that defines the right answer."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Bool, Float, Int

from maxtrain.runtime.chip import Chip

Queries = Float[Array, "batch length heads head_dim"]
Keys = Float[Array, "batch length kv_heads head_dim"]
Values = Float[Array, "batch length kv_heads value_dim"]
Context = Float[Array, "batch length heads value_dim"]
Segments = Int[Array, "batch length"] | None  # a run of equal ids is one document
Sinks = Float[Array, " heads"] | None


@dataclass(frozen=True)
class AttentionRequest:
    """Causal attention, with everything that a back end might be unable to do."""

    chip: Chip
    dtype: jnp.dtype
    head_dim: int
    value_dim: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    segments: bool = False

    @property
    def features(self) -> set[str]:
        return {name for name in ("window", "soft_cap", "sinks", "segments") if getattr(self, name)}


@dataclass(frozen=True)
class AttentionBackend:
    name: str
    attend: Callable[[AttentionRequest, Queries, Keys, Values, Segments, Sinks], Context]
    features: frozenset[str]
    limits: Callable[[AttentionRequest], list[str]] = lambda request: []

    def objections(self, request: AttentionRequest) -> list[str]:
        """Why it cannot serve the request; empty if it can."""
        return self.limits(request) + [
            f"it has no {name}" for name in sorted(request.features - self.features)
        ]


def first_visible(length: int, window: int | None, segments: Segments) -> Int[Array, "#batch length"]:
    """A query sees every key from this one to its own: that is the whole mask."""
    index = jnp.arange(length)[None]
    first = jnp.maximum(index - window + 1, 0) if window else jnp.zeros_like(index)
    if segments is None:
        return first
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0)
    return jnp.maximum(first, jax.lax.cummax(starts, axis=1))


def full_mask(length: int, window: int | None, segments: Segments) -> Bool[Array, "#batch query key"]:
    index = jnp.arange(length)
    return (first_visible(length, window, segments)[..., None] <= index) & (index <= index[:, None])


def cap(scores: Array, limit: float | None) -> Array:
    return limit * jnp.tanh(scores / limit) if limit else scores


def pad_length(x: Array, multiple: int) -> Array:
    """Lengthens axis 1. No real query sees the new keys, since they come after it."""
    return jnp.pad(x, [(0, -size % multiple if axis == 1 else 0) for axis, size in enumerate(x.shape)])


def in_whole_blocks(
    block: int, window: int | None, q: Queries, k: Keys, v: Values, segments: Segments
) -> tuple[Queries, Keys, Values, Int[Array, "#batch length"]]:
    """Pads the length to a multiple of `block`, and adds each query's first visible key."""
    q, k, v = (pad_length(x, block) for x in (q, k, v))
    segments = None if segments is None else pad_length(segments, block)
    return q, k, v, first_visible(q.shape[1], window, segments)


def _reference(
    request: AttentionRequest, q: Queries, k: Keys, v: Values, segments: Segments, sinks: Sinks
) -> Context:
    length, heads = q.shape[1:3]
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores = cap(scores * request.scale, request.soft_cap)
    scores = jnp.where(full_mask(length, request.window, segments)[:, None], scores, -jnp.inf)
    if sinks is not None:
        sink_scores = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
        scores = jnp.concatenate([scores, sink_scores], axis=-1)
    weights = jax.nn.softmax(scores)[..., :length].astype(v.dtype)
    context = jnp.einsum("bhqk,bkhd->bqhd", weights, v, preferred_element_type=jnp.float32)
    return checkpoint_name(context.astype(q.dtype), "context")


EVERY_FEATURE = frozenset({"window", "soft_cap", "sinks", "segments"})
REFERENCE = AttentionBackend("dot_product", _reference, EVERY_FEATURE)
