"""8-bit matmuls that hold no state, to inject wherever `dot_general` or `einsum` is taken.

flax.linen.Dense(512, dot_general=Fp8DotGeneral())
nnx.Linear(256, 512, dot_general=NanooFp8DotGeneral(), rngs=rngs)
"""

from maxtrain.quant.dot import (
    Fp8DotGeneral,
    Fp8Einsum,
    Int8DotGeneral,
    Int8Einsum,
    NanooFp8DotGeneral,
    NanooFp8Einsum,
)
from maxtrain.quant.formats import cast
from maxtrain.quant.grouped import Fp8GroupedMatmul, Int8GroupedMatmul, NanooFp8GroupedMatmul

__all__ = [
    "Fp8DotGeneral",
    "Fp8Einsum",
    "Fp8GroupedMatmul",
    "Int8DotGeneral",
    "Int8Einsum",
    "Int8GroupedMatmul",
    "NanooFp8DotGeneral",
    "NanooFp8Einsum",
    "NanooFp8GroupedMatmul",
    "cast",
]
