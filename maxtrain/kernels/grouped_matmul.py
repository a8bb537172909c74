"""Grouped-matmul back ends: a portable block-sparse one, and megablox on TPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from maxtrain.kernels.matmul import product, settled
from maxtrain.quant.grouped import accumulator
from maxtrain.runtime.chip import Chip

Visit = Callable[[Array, Array, Array, Array], Array]


def _like(rows: Array, weights: Array) -> Array:
    """Weights in the rows' type, unless they are already quantized."""
    return weights if weights.dtype.itemsize == 1 else weights.astype(rows.dtype)


def _only(wanted: Array, x: Array) -> Array:
    return jnp.where(wanted, x, jnp.zeros((), x.dtype))


@dataclass(frozen=True)
class BlockSparse:
    """A loop over tiles of rows, each inside one group. The work follows the rows, not the groups:
    an empty group's matrix is never read, and spare rows are never visited."""

    chip: Chip
    name: ClassVar[str] = "block-sparse"

    def multiply(self, rows: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
        summed = 1 if transposed else 0

        def visit(group: Array, start: Array, inside: Array, result: Array) -> Array:
            tile = lax.dynamic_slice_in_dim(rows, start, len(inside))
            part = product(self.chip, tile, _like(rows, weights[group]), (((1,), (summed,)), ((), ())))
            part = jnp.where(inside, part, lax.dynamic_slice_in_dim(result, start, len(inside)))
            return lax.dynamic_update_slice_in_dim(result, part, start, axis=0)

        return self._each_tile(rows, sizes, visit, (len(rows), weights.shape[2 - summed]))

    def outer(self, lhs: Array, rhs: Array, sizes: Array) -> Array:
        columns = settled(self.chip, _only(jnp.arange(len(lhs))[:, None] < sizes.sum(), lhs).T)

        def visit(group: Array, start: Array, inside: Array, result: Array) -> Array:
            left = lax.dynamic_slice_in_dim(columns, start, len(inside), axis=1)
            right = _only(inside, lax.dynamic_slice_in_dim(rhs, start, len(inside)))
            part = product(self.chip, left, right, (((1,), (0,)), ((), ())))
            return lax.dynamic_update_index_in_dim(result, result[group] + part, group, axis=0)

        return self._each_tile(rhs, sizes, visit, (len(sizes), lhs.shape[1], rhs.shape[1]))

    def _each_tile(self, rows: Array, sizes: Array, visit: Visit, shape: tuple[int, ...]) -> Array:
        """Starts from zeros, and calls `visit(group, first row, which rows are the group's, result)`."""

        def cover(tile: int, starts: Array, stops: Array, result: Array) -> Array:
            tiles = (stops - starts + tile - 1) // tile
            tile_ends = jnp.cumsum(tiles)

            def step(index: Array, result: Array) -> Array:
                group = jnp.sum(tile_ends <= index)
                first = starts[group] + (index - tile_ends[group] + tiles[group]) * tile
                start = jnp.minimum(first, len(rows) - tile)
                row = start + jnp.arange(tile)[:, None]
                return visit(group, start, (first <= row) & (row < stops[group]), result)

            return lax.fori_loop(0, tile_ends[-1], step, result)

        # A zero that XLA cannot see through, or it makes one array for all the loops, early, and copies it.
        zero = jnp.where(sizes[0] < 0, rows[0, 0].astype(accumulator(rows)), 0)
        result, ends = jnp.full(shape, zero), jnp.cumsum(sizes)
        # Large tiles run fastest but waste rows, so a short remainder gets a small one.
        smallest, largest = (32, 512) if self.chip.platform == "cpu" else (128, 4096)
        average = 2 ** round(math.log2(max(1, len(rows) / len(sizes))))
        tile = min(len(rows), largest, max(smallest, average))
        if tile < 4 * smallest:
            return cover(tile, ends - sizes, ends, result)
        cuts = jnp.where(sizes % tile <= tile // 4, ends - sizes % tile, ends)
        return cover(tile // 4, cuts, ends, cover(tile, ends - sizes, cuts, result))


@dataclass(frozen=True)
class Megablox:
    """JAX's Pallas kernels. They take no 8-bit operands, so those are widened, which is exact."""

    chip: Chip
    name: ClassVar[str] = "megablox"

    def multiply(self, rows: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

        count, rows = len(rows), self._prepare(rows)
        tiling = self._tiling(rows, weights.shape[1 if transposed else 2])
        result = gmm(
            rows,
            weights.astype(rows.dtype),
            sizes,
            jnp.float32,
            tiling,
            transpose_rhs=transposed,
            interpret=self.chip.platform != "tpu",
        )
        # It leaves spare rows unwritten.
        return jnp.where(jnp.arange(count)[:, None] < sizes.sum(), result[:count], 0)

    def outer(self, lhs: Array, rhs: Array, sizes: Array) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        lhs, rhs = self._prepare(lhs), self._prepare(rhs)
        tiling = self._tiling(lhs, rhs.shape[1])
        return tgmm(lhs.T, rhs, sizes, jnp.float32, tiling, interpret=self.chip.platform != "tpu")

    @staticmethod
    def _prepare(rows: Array) -> Array:
        rows = rows.astype(jnp.bfloat16) if rows.dtype.itemsize == 1 else rows
        return jnp.pad(rows, ((0, -len(rows) % (512 if len(rows) > 512 else 128)), (0, 0)))

    @staticmethod
    def _tiling(rows: Array, columns: int) -> tuple[int, int, int]:
        """Sized to fit a TPU's 16 MiB of scoped vector memory."""
        widest = 2048 // rows.dtype.itemsize
        return min(len(rows), 512), min(rows.shape[1], widest), min(columns, widest // 2)
