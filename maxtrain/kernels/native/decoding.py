"""A decoding step's matmul and attention on one CPU device: the kernels of `decoding.cc`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int, Num

from maxtrain.kernels.attention import AttentionRequest, Sinks
from maxtrain.kernels.decode_attention import Stored
from maxtrain.kernels.native import build
from maxtrain.runtime.chip import chip_of

TYPES = (jnp.bfloat16, jnp.float32, jnp.int8)
MOST_ROWS = 32  # per matrix; with more, repacking it pays


def matmul(
    rows: Num[Array, "m k"], weights: Num[Array, "*groups n k"], sizes: Int[Array, " groups"]
) -> Float[Array, "m n"]:
    """Each row times its group's matrix, transposed. An empty group's is not read; spare rows give zeros."""
    result = jax.ShapeDtypeStruct((len(rows), weights.shape[-2]), jnp.float32)
    return jax.ffi.ffi_call("maxtrain_matmul", result)(
        rows.astype(weights.dtype), weights, sizes.astype(jnp.int32)
    )


def attention(
    request: AttentionRequest,
    queries: Sequence[Array],
    keys: Sequence[Stored],
    values: Stored,
    held: Array,
    sinks: Sinks,
) -> Array:
    """As `decode_attention`, but each slot reads no further than its own last row."""
    slots, kv_heads, _, dim = values.values.shape
    q = jnp.concatenate(queries, axis=-1).astype(jnp.float32)
    sinks = jnp.full(q.shape[1], -jnp.inf, jnp.float32) if sinks is None else sinks.astype(jnp.float32)
    q = q.reshape(slots, kv_heads, -1, q.shape[-1])
    cache = [np.zeros(0, np.float32) if x is None else x for part in (*keys, values) for x in part]
    call = jax.ffi.ffi_call("maxtrain_attention", jax.ShapeDtypeStruct((*q.shape[:3], dim), jnp.float32))
    scale, cap = np.float32(request.scale), np.float32(request.soft_cap or 0)
    context = call(q, held.astype(jnp.int32), sinks, *cache, scale=scale, cap=cap)
    return context.reshape(slots, -1, dim).astype(request.dtype)


def serves(mesh: Mesh) -> bool:
    """XLA cannot split a call to these kernels over devices."""
    return mesh.size == 1 and chip_of(mesh).platform == "cpu" and not obstacle()


def obstacle() -> str:
    return build.obstacle("decoding")
