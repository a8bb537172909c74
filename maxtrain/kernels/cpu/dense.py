"""The matmul of `dense.cc`. Unlike XLA's, it needs no transposed copy for a weight's gradient."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtrain.kernels.cpu.calling import call_in_float32
from maxtrain.kernels.cpu.matmul import CpuDotGeneral
from maxtrain.quant.dot import Dimensions, free_axes

_FEWEST_ROWS = 16  # With fewer, copying the other operand costs more than the products do.


@dataclass(frozen=True)
class NativeDotGeneral(CpuDotGeneral):
    """It takes a projection's three matmuls, unless the processor has faster units for their type."""

    def product(self, lhs: Array, rhs: Array, dimensions: Dimensions, gradient: str | None = None) -> Array:
        (lhs_summed, rhs_summed), (batch, _) = dimensions
        left, right = _as_matrix(lhs, lhs_summed), _as_matrix(rhs, rhs_summed)
        dtype = rhs.dtype if gradient == "lhs" else lhs.dtype
        suits = dtype == jnp.float32 or (dtype == jnp.bfloat16 and not self.chip.native_bf16)
        if batch or not (suits and left and right) or min(left[0].shape) < _FEWEST_ROWS:
            return super().product(lhs, rhs, dimensions, gradient)
        (a, a_axis), (b, b_axis) = left, right
        if a.shape[a_axis] != b.shape[b_axis]:  # The C++ checks nothing.
            raise TypeError(f"Cannot multiply {lhs.shape} by {rhs.shape}: their summed axes differ.")
        (result,) = call_in_float32(
            "dense",
            [(a.shape[1 - a_axis], b.shape[1 - b_axis])],
            a.astype(dtype),
            b.astype(dtype),
            lhs_axis=np.int64(a_axis),
            rhs_axis=np.int64(b_axis),
        )
        return result.reshape(*_free_shape(lhs, lhs_summed), *_free_shape(rhs, rhs_summed))


def _as_matrix(x: Array, summed: tuple[int, ...]) -> tuple[Array, int] | None:
    """With the one axis that is summed. None unless the summed axes are its first or its last."""
    axes = tuple(range(x.ndim))
    size = math.prod(x.shape[axis] for axis in summed)
    if x.size and summed == axes[: len(summed)]:
        return x.reshape(size, -1), 0
    if x.size and summed == axes[x.ndim - len(summed) :]:
        return x.reshape(-1, size), 1
    return None


def _free_shape(x: Array, summed: tuple[int, ...]) -> list[int]:
    return [x.shape[axis] for axis in free_axes(x, summed)]
