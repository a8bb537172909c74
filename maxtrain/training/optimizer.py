"""Runs any Optax transformation, with its state kept as flat named arrays.

Optax nests its state in ways that change with its version and with our settings. Between steps we hold
`mu.<weight>` and `nu.<weight>`, and any other leaf under its path, so that checkpoints are easy to read.
"""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct
from jax.sharding import Mesh

from maxtrain.api import Weights
from maxtrain.rules import Rules
from maxtrain.runtime.mesh import sharding
from maxtrain.training.rounding import round_stochastically

Path = tuple[Any, ...]  # of a leaf in Optax's state
_MOMENTS = ("mu", "nu")


@dataclass(frozen=True)
class UpdateRule:
    name: str
    at_rate: Callable[[Any], optax.GradientTransformation]
    follows_schedule: bool = True  # False if it came with a learning rate of its own
    # True for maxtrain's own. Only their moments are kept, in their weights' type or in `mu_dtype`.
    moments_only: bool = False
    mu_dtype: str = ""


class NamedOptimizer:
    """The arithmetic is in float32, whatever types the weights and moments are stored in."""

    def __init__(self, rule: UpdateRule, trained: dict[str, ShapeDtypeStruct], mesh: Mesh, rules: Rules):
        self.rule = rule
        self._is_unbiased = rules.rounds_stochastically
        self._trained = trained
        leaves = dict(jax.tree.leaves_with_path(jax.eval_shape(self._initial_state, trained)))
        self._names = self._name_leaves([path for path, x in leaves.items() if self._is_kept(path, x)])
        self.shapes = {
            name: self._stored_shape(path, leaves[path], mesh) for path, name in self._names.items()
        }

    def initialize(self, trained: Weights) -> dict[str, Array]:
        def initial(trained: Weights) -> dict[str, Array]:
            leaves = self._flatten(self._initial_state(trained))
            return {name: x.astype(self.shapes[name].dtype) for name, x in leaves.items()}

        shardings = {name: self.shapes[name].sharding for name in self._names.values()}
        return jax.jit(initial, out_shardings=shardings)(trained)

    def update(
        self, trained: Weights, stored: dict[str, Array], gradients: Weights, step: Array, rate: Array
    ) -> tuple[Weights, dict[str, Array]]:
        """The weights and the state after one step."""

        def restore(path: Path, initial: Any) -> Any:
            if path in self._names:
                return _from_stored(stored[self._names[path]], like=initial)
            is_count = self.rule.moments_only and _field(path, -1) == "count"
            return step if is_count else initial

        transform = self.rule.at_rate(rate)
        wide = _in_float32(trained)
        state = jax.tree.map_with_path(restore, transform.init(wide))
        updates, state = transform.update(_in_float32(gradients), state, wide)
        updated = {name: wide[name] + updates[name] for name in trained}
        return self._narrow(updated, trained, step), self._narrow(self._flatten(state), self.shapes, step)

    def _narrow(self, arrays: dict[str, Array], like: Mapping[str, Any], step: Array) -> dict[str, Array]:
        narrowed = {}
        for name, x in arrays.items():
            if self._is_unbiased and (x.dtype, like[name].dtype) == (jnp.float32, jnp.bfloat16):
                narrowed[name] = round_stochastically(x, name, step)
            else:
                narrowed[name] = x.astype(like[name].dtype)
        return narrowed

    def _initial_state(self, trained: Any) -> optax.OptState:
        return self.rule.at_rate(0.0).init(_in_float32(trained))

    def _flatten(self, state: optax.OptState) -> dict[str, Array]:
        leaves = dict(jax.tree.leaves_with_path(state))
        return {name: _as_numbers(leaves[path]) for path, name in self._names.items()}

    def _is_kept(self, path: Path, leaf: ShapeDtypeStruct) -> bool:
        if self.rule.moments_only:
            return _field(path, -2) in _MOMENTS
        # `optax.inject_hyperparams` holds the rate in its state, where it would stay at its first value.
        is_rate = _field(path, -2) == "hyperparams" and _field(path, -1) == "learning_rate"
        return leaf.size > 0 and not (is_rate and self.rule.follows_schedule)

    def _name_leaves(self, paths: list[Path]) -> dict[Path, str]:
        """A moment has its short name, unless a chain holds two of that name."""
        full = {path: jax.tree_util.keystr(path, simple=True, separator=".") or "state" for path in paths}
        short = {
            path: f"{_field(path, -2)}.{_field(path, -1)}"
            for path in paths
            if _field(path, -2) in _MOMENTS and _field(path, -1) in self._trained
        }
        uses = collections.Counter(short.values())
        return full | {path: name for path, name in short.items() if uses[name] == 1}

    def _stored_shape(self, path: Path, leaf: ShapeDtypeStruct, mesh: Mesh) -> ShapeDtypeStruct:
        """A leaf in the shape of its weight is split as the weight is. Any other is on every device."""
        leaf = jax.eval_shape(_as_numbers, leaf)
        fields = [_field(path, index) for index in range(len(path))]
        weight = next((self._trained[name] for name in fields if name in self._trained), None)
        if weight is None or weight.shape != leaf.shape:
            return ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(mesh, leaf.shape))
        dtype = leaf.dtype
        if self.rule.moments_only:
            dtype = self.rule.mu_dtype if "mu" in fields and self.rule.mu_dtype else weight.dtype
        return ShapeDtypeStruct(leaf.shape, dtype, sharding=weight.sharding)


def _field(path: Path, index: int) -> str:
    """One step of the path, be it an attribute, a key or a position. Empty if the path is too short."""
    return jax.tree_util.keystr((path[index],), simple=True) if -len(path) <= index < len(path) else ""


def _in_float32(arrays: Weights) -> Weights:
    return {name: x.astype(jnp.float32) for name, x in arrays.items()}


def _is_random_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_numbers(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    return jax.random.key_data(leaf) if _is_random_key(leaf) else leaf


def _from_stored(stored: Array, like: Any) -> Array:
    like = jnp.asarray(like)
    if _is_random_key(like):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like))
    return stored.astype(like.dtype)
