"""Weight matrices prepared once for decoding, and the matmuls that take them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxtrain.kernels.matmul import product
from maxtrain.kernels.native import decoding as native
from maxtrain.quant.dot import Dimensions
from maxtrain.quant.formats import quantize
from maxtrain.quant.grouped import GroupedMatmul, group_of_rows
from maxtrain.runtime.chip import Chip


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Stands where a layer expects a kernel of [..., inputs, outputs], and reaches its matmul untouched."""

    values: Array
    scale: Array | None  # of 8-bit values: [..., copies, outputs], with a copy for each shard of the inputs
    transposed: bool = field(metadata={"static": True})  # only on one CPU device

    def __getitem__(self, everything: Any) -> "Matrix":
        return self

    def __len__(self) -> int:
        return len(self.values)

    def astype(self, dtype: Any) -> "Matrix":
        return self

    def is_thin(self, rows: int) -> bool:
        few = rows <= native.MOST_ROWS * math.prod(self.values.shape[:-2])
        return self.transposed and few and self.values.dtype in native.TYPES and not native.obstacle()

    def times(self, chip: Chip, x: Array) -> Array:
        """`x @ self`, in float32."""
        if self.scale is not None:
            values, scale = quantize(x, self.values.dtype, (x.ndim - 1,))
            return replace(self, scale=None).times(chip, values).astype(jnp.float32) * scale * self.scale[0]
        rows = math.prod(x.shape[:-1])
        if self.is_thin(rows):
            return native.matmul(x.reshape(rows, -1), self.values, jnp.array([rows])).reshape(
                *x.shape[:-1], -1
            )
        if rows == 1 and chip.platform == "cpu":  # XLA multiplies two rows several times as fast as one
            return lax.optimization_barrier(self.times(chip, jnp.concatenate([x, x])))[:1]
        return product(chip, x, self.values, (((x.ndim - 1,), (int(self.transposed),)), ((), ())))


@dataclass(frozen=True)
class MatrixDotGeneral:
    chip: Chip
    plain: Any  # the `dot_general` for a kernel that was left as an array

    def __call__(self, x: Array, kernel: Matrix | Array, dimensions: Dimensions, **options: Any) -> Array:
        if not isinstance(kernel, Matrix):
            return self.plain(x, kernel, dimensions, **options)
        return kernel.times(self.chip, x).astype(options.get("preferred_element_type") or x.dtype)


@dataclass(frozen=True)
class MatrixGroupedMatmul(GroupedMatmul):
    def __call__(self, rows: Array, weights: Any, sizes: Array) -> Array:
        x, scale = (rows, None) if weights.scale is None else quantize(rows, weights.values.dtype, (1,))
        if weights.is_thin(len(rows)):
            y = native.matmul(x, weights.values, sizes)
        else:
            y = self.kernel.multiply(x, weights.values, sizes, weights.transposed)
        if scale is not None:
            y = y.astype(jnp.float32) * scale * weights.scale[group_of_rows(sizes, len(rows)), 0]
        return y.astype(rows.dtype)
