"""The forms of a matmul that XLA runs fast on CPU."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from maxtrain.quant.dot import CustomDotGeneral, Dimensions, free_axes
from maxtrain.quant.grouped import accumulator
from maxtrain.runtime.chip import Chip

_THIN = 8  # an operand that is this many times smaller than the other


def product(chip: Chip, lhs: Array, rhs: Array, dimensions: Dimensions) -> Array:
    """`lax.dot_general` with a 32-bit result, which is three times as fast as a bf16 one."""
    lhs, dimensions = _summed_axes_last(lhs, dimensions)
    if lhs.dtype == jnp.bfloat16 and not chip.native_bf16:
        # The products are the same, and XLA's float32 kernel beats its emulated bf16 one.
        lhs = lhs.astype(jnp.float32)
        rhs = rhs.astype(jnp.float32)
    result = lax.dot_general(lhs, rhs, dimensions, preferred_element_type=accumulator(lhs))
    # If the result is transposed, XLA swaps the operands, and may then have no bf16 kernel at all.
    return lax.optimization_barrier(result)


def row_major(x: Array) -> Array:
    """Has `x` written out in row-major order. Left alone, XLA turns a transposition into a
    change of layout, and then every operation nearby reads memory with a stride."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _summed_axes_last(lhs: Array, dimensions: Dimensions) -> tuple[Array, Dimensions]:
    """XLA's fast kernel takes no transposed left operand."""
    (summed, rhs_summed), (batch, rhs_batch) = dimensions
    order = (*batch, *free_axes(lhs, summed, batch), *summed)
    axes = tuple(range(lhs.ndim))
    if order == axes:
        return lhs, dimensions
    moved = (axes[lhs.ndim - len(summed) :], rhs_summed), (axes[: len(batch)], rhs_batch)
    return row_major(lhs.transpose(order)), moved


@dataclass(frozen=True)
class CpuDotGeneral(CustomDotGeneral):
    """Gives the backward matmuls the fast form too, which autodiff would not."""

    chip: Chip

    def product(self, lhs: Array, rhs: Array, dimensions: Dimensions, gradient: str | None = None) -> Array:
        dtype = rhs.dtype if gradient == "lhs" else lhs.dtype
        lhs = lhs.astype(dtype)
        rhs = rhs.astype(dtype)
        (summed, rhs_summed), (batch, _) = dimensions
        if gradient == "rhs" and not batch and rhs.size * _THIN <= lhs.size:
            # The left operand has to be transposed. For an adapter's gradient, the other is far smaller.
            swapped = product(self.chip, rhs, lhs, ((rhs_summed, summed), ((), ())))
            rhs_free = range(rhs.ndim - len(rhs_summed))
            return jnp.moveaxis(swapped, rhs_free, range(-len(rhs_free), 0))
        return product(self.chip, lhs, rhs, dimensions)
