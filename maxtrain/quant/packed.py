"""A frozen matrix in 4 or 8 bits, with one scale for each block of its inputs. QLoRA's base is kept so."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Num

from maxtrain.quant.formats import quantize

# Quantiles of a normal distribution, from "QLoRA: Efficient Finetuning of Quantized LLMs", appendix E.
NF4_LEVELS = np.array(
    [
        -1.0,
        -0.6961928009986877,
        -0.5250730514526367,
        -0.39491748809814453,
        -0.28444138169288635,
        -0.18477343022823334,
        -0.09105003625154495,
        0.0,
        0.07958029955625534,
        0.16093020141124725,
        0.24611230194568634,
        0.33791524171829224,
        0.44070982933044434,
        0.5626170039176941,
        0.7229568362236023,
        1.0,
    ],
    np.float32,
)
_NF4_BLOCK = 64
_EIGHT_BITS = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}

Matrix = Float[Array, "*leading inputs outputs"]
Codes = Num[Array, "*leading code_rows outputs"]
Scales = Float[Array, "*leading scale_rows outputs"]


@dataclass(frozen=True)
class Packing:
    """How one matrix is stored. Any slice of the inputs that `for_matrix` allowed for widens on its own."""

    qtype: str  # nf4, int8 or fp8
    block: int  # consecutive inputs that are quantized with one scale; the last block may be shorter
    inputs_per_code: int  # 2 where a byte holds two 4-bit values
    inputs_per_scale: int  # a divisor of `block`; if it is smaller, a block's scale is stored several times

    @classmethod
    def for_matrix(cls, qtype: str, block: int, inputs: int, shards: int = 1) -> "Packing":
        """A `block` of 0 is 64 in NF4, and otherwise all the inputs. `shards` devices may split those."""
        block = min(block or (_NF4_BLOCK if qtype == "nf4" else inputs), inputs)
        own_inputs = inputs // shards
        inputs_per_code = 2 if qtype == "nf4" and own_inputs % 2 == 0 else 1
        return cls(qtype, block, inputs_per_code, math.gcd(block, own_inputs))

    def pack(self, matrix: Matrix) -> tuple[Codes, Scales]:
        *leading, inputs, outputs = matrix.shape
        padding = [(0, 0)] * len(leading) + [(0, -inputs % self.block), (0, 0)]
        blocks = jnp.pad(matrix.astype(jnp.float32), padding).reshape(*leading, -1, self.block, outputs)
        if self.qtype == "nf4":
            codes, scales = _nearest_levels(blocks)
        else:
            codes, scales = quantize(blocks, _EIGHT_BITS[self.qtype], (blocks.ndim - 2,))
        codes = codes.reshape(*leading, -1, outputs)[..., :inputs, :]
        if self.inputs_per_code == 2:
            pairs = codes.reshape(*leading, -1, 2, outputs)
            codes = pairs[..., 0, :] << 4 | pairs[..., 1, :]
        scales = jnp.repeat(scales[..., 0, :], self.block // self.inputs_per_scale, axis=-2)
        return codes, scales[..., : inputs // self.inputs_per_scale, :]

    def widen(self, codes: Codes, scales: Scales) -> Matrix:
        """The float32 matrix that they stand for."""
        *leading, _, outputs = codes.shape
        if self.inputs_per_code == 2:
            shifts = np.array([[4], [0]], np.uint8)
            codes = codes[..., None, :] >> shifts & 15
        values = _levels_of(codes) if self.qtype == "nf4" else codes.astype(jnp.float32)
        values = values.reshape(*leading, -1, self.inputs_per_scale, outputs)
        return (values * scales[..., None, :]).reshape(*leading, -1, outputs)


def _nearest_levels(blocks: Array) -> tuple[Array, Array]:
    """Each value's place among the levels, once its block's largest magnitude is scaled to 1."""
    scales = jnp.max(jnp.abs(blocks), axis=-2, keepdims=True)
    scaled = blocks / jnp.where(scales == 0, 1, scales)
    codes = jnp.zeros(blocks.shape, jnp.uint8)
    for midpoint in (NF4_LEVELS[:-1] + NF4_LEVELS[1:]) / 2:
        codes += scaled > midpoint
    return codes, scales


def _levels_of(codes: Array) -> Array:
    """Selects, which every compiler fuses with its neighbours. A TPU would run a gather value by value."""
    return lax.select_n(codes, *(jnp.full(codes.shape, level) for level in NF4_LEVELS))
