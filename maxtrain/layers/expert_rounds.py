"""Under expert parallelism, has a device touch only the choices that name its own experts.

Any number may, and shapes are static. So it takes them in rounds of a little over its fair share:
one round when the router is balanced, and more when it is not. No token is dropped.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from maxtrain.layers.perturbed import split

SLACK = 1.5


def in_rounds(
    apply: Callable[..., Array],
    devices: int,
    count: int,
    experts: Any,
    x: Array,
    chosen: Array,
    shares: Array,
) -> Array:
    """Equals `apply(experts, x, chosen, shares)`, which ignores choices outside `range(count)`."""
    top_k = chosen.shape[-1]
    choices = chosen.size
    size = math.ceil(SLACK * choices / devices)
    chosen = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    order = jnp.pad(jnp.argsort(chosen), (0, -choices % size), constant_values=choices).reshape(-1, size)

    def one_round(index: Array, indices: tuple[Array, Array], inputs: tuple[Any, Array, Array]) -> Array:
        order, chosen = indices
        experts, tokens, shares = inputs
        picks = order[index]
        y = apply(
            experts,
            tokens.at[picks // top_k].get(mode="fill", fill_value=0),
            chosen.at[picks].get(mode="fill", fill_value=count)[:, None],
            shares.at[picks].get(mode="fill", fill_value=0)[:, None],
        )
        return jnp.zeros(tokens.shape).at[picks // top_k].add(y.astype(jnp.float32), mode="drop")

    own_choices = jnp.sum(chosen < count)
    rounds = (own_choices + size - 1) // size
    inputs = experts, x.reshape(-1, x.shape[-1]), shares.ravel()
    y = _sum_of(one_round, rounds, (order, chosen), inputs)
    return y.astype(x.dtype).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of(term: Callable[..., Array], rounds: Array, indices: Any, inputs: Any) -> Array:
    """JAX cannot differentiate a loop of unknown length, so the backward pass is a second such loop."""
    _, tokens, _ = inputs
    zeros = jnp.zeros(tokens.shape)
    return lax.fori_loop(0, rounds, lambda index, total: total + term(index, indices, inputs), zeros)


def _forward(term: Callable[..., Array], rounds: Any, indices: Any, inputs: Any) -> tuple[Array, Any]:
    rounds, indices, values = custom_vjp_primal_tree_values((rounds, indices, inputs))
    return _sum_of(term, rounds, indices, values), (rounds, indices, split(inputs))


def _backward(term: Callable[..., Array], saved: Any, g: Array) -> tuple[None, None, Any]:
    rounds, indices, inputs = saved

    def add(index: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, inputs.pullback(functools.partial(term, index, indices), g))

    return None, None, lax.fori_loop(0, rounds, add, jax.tree.map(jnp.zeros_like, inputs.perturbed))


_sum_of.defvjp(_forward, _backward, symbolic_zeros=True)
