"""The attention kernel of `unmasked.cc`. It computes in float32, whatever its operands' type."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtrain.kernels.attention.masks import NO_MASK, Segments
from maxtrain.kernels.attention.request import (
    NON_CAUSAL,
    OTHER_LENGTH,
    AttentionKernel,
    AttentionRequest,
    Context,
    Keys,
    Queries,
    Sinks,
    Values,
)
from maxtrain.kernels.cpu.build import build_error
from maxtrain.kernels.cpu.calling import call_in_float32


def _forward(scale: float, q: Queries, k: Keys, v: Values) -> tuple[Context, Any]:
    batch, length, heads, dim = q.shape
    if k.shape != (batch, k.shape[1], heads, dim) or v.shape[:3] != k.shape[:3]:  # The C++ checks nothing.
        raise ValueError(f"Queries of {q.shape} do not go with keys of {k.shape} and values of {v.shape}.")
    shapes = [(batch, length, heads, v.shape[3]), (batch, heads, length)]
    context, log_sum = call_in_float32("attend_unmasked", shapes, q, k, v, scale=np.float32(scale))
    context, log_sum = checkpoint_name((context.astype(q.dtype), log_sum), "context")
    return context, (q, k, v, context, log_sum)


def _backward(scale: float, saved: Any, d_context: Array) -> tuple[Array, ...]:
    inputs = saved[:3]
    gradients = call_in_float32(
        "attend_unmasked_backward", [x.shape for x in inputs], *saved, d_context, scale=np.float32(scale)
    )
    return tuple(gradient.astype(x.dtype) for gradient, x in zip(gradients, inputs, strict=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scale: float, q: Queries, k: Keys, v: Values) -> Context:
    return _forward(scale, q, k, v)[0]


_attend.defvjp(_forward, _backward)


def _attention(
    request: AttentionRequest, q: Queries, k: Keys, v: Values, segments: Segments, sinks: Sinks
) -> Context:
    group = q.shape[2] // k.shape[2]
    return _attend(request.scale, q, jnp.repeat(k, group, axis=2), jnp.repeat(v, group, axis=2))


def _limits(request: AttentionRequest) -> list[str]:
    error = build_error("unmasked")
    return [error] if error else []


NATIVE_UNMASKED = AttentionKernel(
    "native",
    _attention,
    frozenset({NON_CAUSAL, OTHER_LENGTH}),
    _limits,
    suits=lambda request: request.mask == NO_MASK,
)
