"""cuDNN's fused attention, for NVIDIA GPUs.

It is not given packed documents. It would take them as a mask of length x length, which skips no tiles, or
as offsets, which need a fixed bound on the documents in a row.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from maxtrain.kernels.attention.masks import Segments, pad_length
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
    unless_causal_or_unmasked,
)

_LENGTH_MULTIPLE = 128  # its backward pass wants round lengths


def _cudnn(
    request: AttentionRequest, q: Queries, k: Keys, v: Values, segments: Segments, sinks: Sinks
) -> Context:
    batch, length = q.shape[:2]
    keys = k.shape[1]
    q, k, v = (pad_length(x, _LENGTH_MULTIPLE) for x in (q, k, v))
    shows_padding = not request.mask.causal and keys != k.shape[1]
    window = (request.mask.window - 1, 0) if request.mask.window else None
    context = jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=request.scale,
        is_causal=request.mask.causal,
        key_value_seq_lengths=jnp.full(batch, keys, jnp.int32) if shows_padding else None,
        local_window_size=window,
        implementation="cudnn" if request.chip.platform == "cuda" else "xla",  # the latter for tests
    )
    return context[:, :length]


def is_cudnn_forward(primitive: Primitive, *operands: object, **parameters: object) -> bool:
    """A remat policy. What cuDNN's backward pass needs is made inside JAX, where we cannot name it."""
    return primitive.name == "dot_product_attention_fwd_wrapper"


def _limits(request: AttentionRequest) -> list[str]:
    if request.chip.cuda_capability < 8:
        return ["it needs an NVIDIA GPU, Ampere or later"]
    largest = 256 if request.chip.cuda_capability >= 9 else 128
    limits = unless_causal_or_unmasked(request)
    if not request.chip.present:
        limits.append("it cannot be compiled without a card")
    if request.dtype != jnp.bfloat16:
        limits.append("it needs dtype=bfloat16")
    if request.head_dim % 8 or request.head_dim > largest:
        limits.append(f"its head size is a multiple of 8 up to {largest}")
    if request.head_dim != request.value_dim:
        limits.append("its keys and values have one size")
    return limits


CUDNN = AttentionKernel("cudnn", _cudnn, frozenset({"window", NON_CAUSAL, OTHER_LENGTH}), _limits)
