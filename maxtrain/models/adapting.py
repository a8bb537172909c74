"""Gives any built model an adapter, and takes a model's weights back to those of one without."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from maxtrain.api import Axes
from maxtrain.layers.layout import unstacked_names
from maxtrain.layers.linear import Linear, PlainLinear
from maxtrain.layers.lora import LowRank, PackedKernel, Unmerged
from maxtrain.layers.router import Router
from maxtrain.layers.weights import info_of
from maxtrain.models.adapter_spec import FACTORS, KERNEL, PACKED, AdapterSpec, module_of
from maxtrain.quant.packed import Packing
from maxtrain.runtime.mesh import shard_count, split_of


def add_adapter(model: nnx.Module, adapter: AdapterSpec, mesh: Mesh, key: Array) -> nnx.Module:
    """The model with an update beside each chosen matrix. Under QLoRA every projection is also packed."""
    modules = _named_modules(model)
    plain = [name for name, module in modules.values() if isinstance(module, PlainLinear)]
    linear = [name for name, module in modules.values() if isinstance(module, Linear)]
    projections = [name for name in linear if name not in plain]
    routers = [name for name, module in modules.values() if isinstance(module, Router)]
    chosen = adapter.choose(projections, routers, plain)
    for name, module in modules.values():
        kernel = module.kernel.get_value()
        axes = info_of(module.kernel, kernel.ndim).axes
        if name in chosen:
            a, b = _fresh_factors(name, kernel.shape, adapter.lora.lora_rank, key)
            module.lora = LowRank(a, b, adapter.scale, axes)
        if adapter.lora.lora_weight_qtype and name in projections:
            module.packed = PackedKernel(kernel, packing_for(adapter, mesh, kernel.shape, axes), axes)
            del module.kernel
    return model


def packing_for(adapter: AdapterSpec, mesh: Mesh, shape: tuple[int, ...], axes: Axes) -> Packing:
    """How QLoRA stores a matrix. The values that it stands for do not depend on the mesh."""
    inputs = shape[-2]
    is_gathered = axes[-2] == "embed"
    shards = 1 if is_gathered else shard_count(mesh, split_of(mesh, axes[-2], inputs))
    return Packing.for_matrix(adapter.lora.lora_weight_qtype, adapter.lora.lora_tile_size, inputs, shards)


def as_plain(
    weights: Mapping[str, Array], adapter: AdapterSpec, layered: Mapping[str, Any]
) -> dict[str, Any]:
    """The weights of the model without an adapter, with an `Unmerged` for each matrix that is in parts.

    `layered` has the shapes of that model, with no layers stacked.
    """
    plain: dict[str, Any] = {}
    for name, x in weights.items():
        module = module_of(name)
        if module is None:
            plain[name] = x
            continue
        factors = tuple(weights[module + ending] for ending in FACTORS if module + ending in weights)
        if name.endswith(KERNEL):
            plain[name] = Unmerged((x,), factors, None, adapter.scale) if factors else x
        elif name.endswith(PACKED[0]):
            scales = weights[module + PACKED[1]]
            first_layer, *_ = unstacked_names(module) or [module]
            inputs = layered[first_layer + KERNEL].shape[-2]
            # Read off the arrays, which may have been packed for another mesh.
            span = inputs // scales.shape[-2]
            packing = Packing(adapter.lora.lora_weight_qtype, span, inputs // x.shape[-2], span)
            plain[module + KERNEL] = Unmerged((x, scales), factors, packing, adapter.scale)
    return plain


def _is_adaptable(node: Any) -> bool:
    return isinstance(node, Linear | Router)


def _named_modules(model: nnx.Module) -> dict[int, tuple[str, Any]]:
    """By identity, so that a module which two layers share appears once, under its first name."""
    modules: dict[int, tuple[str, Any]] = {}
    for path, node in jax.tree.leaves_with_path(model, is_leaf=_is_adaptable):
        if _is_adaptable(node):
            modules.setdefault(id(node), (jax.tree_util.keystr(path, simple=True, separator="."), node))
    return modules


def _fresh_factors(module: str, shape: tuple[int, ...], rank: int, key: Array) -> tuple[Array, Array]:
    """As in PEFT, `a` is uniform within 1/sqrt(inputs) and `b` is zero. Each layer draws by its own name."""
    *leading, inputs, outputs = shape
    layers = unstacked_names(module)
    own_shape = (*leading[1:], inputs, rank) if layers else (*leading, inputs, rank)

    def draw(name_hash: Array) -> Array:
        bound = inputs**-0.5
        return jax.random.uniform(jax.random.fold_in(key, name_hash), own_shape, jnp.float32, -bound, bound)

    hashes = jnp.array([zlib.crc32(name.encode()) for name in layers or [module]], jnp.uint32)
    a = jax.vmap(draw)(hashes).reshape(*leading, inputs, rank)
    return a, jnp.zeros((*leading, rank, outputs), jnp.float32)
