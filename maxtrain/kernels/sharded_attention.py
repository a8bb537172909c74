"""Runs an attention back end on each device's own sequences and heads."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from maxtrain.kernels.attention import AttentionRequest, Context, Keys, Queries, Segments, Sinks, Values
from maxtrain.kernels.selection import choose_attention
from maxtrain.runtime.mesh import partition, split_of, ways


def attend(
    mesh: Mesh,
    preference: str,
    request: AttentionRequest,
    q: Queries,
    k: Keys,
    v: Values,
    segments: Segments,
    sinks: Sinks,
) -> Context:
    backend, _ = choose_attention(request, preference)
    local = functools.partial(backend.attend, request)
    if mesh.size == 1:
        return local(q, k, v, segments, sinks)
    # With more devices than kv heads, each device gets a copy of the one that its queries use.
    kv_heads = k.shape[2]
    copies = math.lcm(kv_heads, ways(mesh, split_of(mesh, "attention_heads", q.shape[2]))) // kv_heads
    if copies > 1:
        k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    spec = partition(mesh, q.shape, ("batch", None, "attention_heads", None))
    in_specs = spec, spec, spec, PartitionSpec(spec[0]), PartitionSpec(spec[2])
    return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=spec, check_vma=False)(
        q, k, v, segments, sinks
    )
