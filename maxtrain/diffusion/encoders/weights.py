"""How the encoders' layers ask for their weights.

A layer names each tensor, with its shape, where it uses it. So the same code both computes, and tells
which tensors a file must hold.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    """The tensors under one name. As with paths, `weights / "conv1"` goes a level down."""

    find: Callable[[str, Shape], jax.Array]
    prefix: str = ""

    @classmethod
    def of(cls, arrays: Mapping[str, jax.Array]) -> "Weights":
        return cls(lambda name, _: arrays[name])

    def __truediv__(self, name: str | int) -> "Weights":
        return Weights(self.find, f"{self.prefix}{name}.")

    def get(self, name: str, *shape: int) -> jax.Array:
        return self.find(self.prefix + name, shape)


def shapes_used_by(compute: Callable[[Weights], Any]) -> dict[str, Shape]:
    """The tensors that a function asks for. It is only traced, so nothing is allocated."""
    shapes = {}

    def record(name: str, shape: Shape) -> jax.Array:
        shapes[name] = shape
        return jnp.zeros(shape)

    jax.eval_shape(lambda: compute(Weights(record)))
    return shapes
