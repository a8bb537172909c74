"""Lets a hand-written backward pass leave out the inputs that need no gradient, such as frozen weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array


class Split(NamedTuple):
    """One tree twice. Each leaf is in one of the two, and is None in the other."""

    perturbed: Any
    constant: Any

    def pullback(self, function: Callable[[Any], Array], g: Array) -> Any:
        """The gradient of `function` of the whole tree, in the form of `perturbed`."""

        def of_perturbed(perturbed: Any) -> Array:
            whole = jax.tree.map(_either, perturbed, self.constant, is_leaf=lambda node: node is None)
            return function(whole)

        _, pullback = jax.vjp(of_perturbed, self.perturbed)
        return pullback(g)[0]


def split(primals: Any) -> Split:
    """`primals` is an argument of a forward rule that was defined with `symbolic_zeros=True`."""
    return Split(
        jax.tree.map(lambda primal: primal.value if primal.perturbed else None, primals),
        jax.tree.map(lambda primal: None if primal.perturbed else primal.value, primals),
    )


def _either(one: Array | None, other: Array | None) -> Array | None:
    return other if one is None else one
