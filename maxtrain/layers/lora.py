"""The two parts that LoRA and QLoRA add to a projection: a low-rank update, and a packed base."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from maxtrain.api import Axes, WeightInfo
from maxtrain.quant.packed import Packing

Matmul = Callable[[Array, Array], Array]


class LowRank(nnx.Module):
    """The update `scale * a @ b`, for a matrix with `axes`. It is float32, whatever `weight_dtype` is."""

    def __init__(self, a: Array, b: Array, scale: float, axes: Axes):
        *leading, inputs, outputs = axes
        self.scale = scale
        self.a = nnx.Param(a, info=WeightInfo((*leading, inputs, None), "adapter"))
        self.b = nnx.Param(b, info=WeightInfo((*leading, None, outputs), "adapter"))

    def __call__(self, x: Array, matmul: Matmul) -> Array:
        narrow = matmul(x, self.a.get_value())
        return matmul(self.scale * narrow, self.b.get_value())

    def matrix(self) -> Array:
        return _product(self.a.get_value(), self.b.get_value(), self.scale)


class PackedKernel(nnx.Module):
    """Stands for a frozen matrix with `axes`, in 4 or 8 bits."""

    def __init__(self, kernel: Array, packing: Packing, axes: Axes):
        codes, scales = packing.pack(kernel)
        info = WeightInfo(axes, "packed", trained=False)
        self.packing = packing
        self.codes = nnx.Variable(codes, info=info)
        self.scales = nnx.Variable(scales, info=info)

    def __call__(self, x: Array, matmul: Matmul, dtype: jnp.dtype) -> Array:
        """`matmul(x, matrix)`. The backward pass widens the matrix again, so no wide copy waits for it."""

        @jax.checkpoint
        def multiply(x: Array, codes: Array, scales: Array) -> Array:
            return matmul(x, self.packing.widen(codes, scales).astype(dtype))

        return multiply(x, self.codes.get_value(), self.scales.get_value())

    def matrix(self) -> Array:
        return self.packing.widen(self.codes.get_value(), self.scales.get_value())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unmerged:
    """Stands for the one matrix that a base and its update add up to. Only `astype` computes that."""

    base: tuple[Array, ...]  # the kernel, or its codes and scales
    factors: tuple[Array, ...]  # a and b, or nothing
    packing: Packing | None = field(metadata={"static": True})
    scale: float = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, outputs = self.base[0].shape
        return *leading, rows * (self.packing.inputs_per_code if self.packing else 1), outputs

    def __getitem__(self, layer: int) -> Self:
        return jax.tree.map(lambda x: x[layer], self)

    def astype(self, dtype: Any) -> Array:
        """The sum is taken in float32, and rounded once."""
        matrix = self.packing.widen(*self.base) if self.packing else self.base[0].astype(jnp.float32)
        if self.factors:
            a, b = self.factors
            matrix += _product(a, b, self.scale)
        return matrix.astype(dtype)


def _product(a: Array, b: Array, scale: float) -> Array:
    return scale * jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
