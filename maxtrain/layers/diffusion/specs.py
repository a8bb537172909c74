"""The specs of the diffusion blocks. As with the other specs, only `build` needs JAX."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flax import nnx

    from maxtrain.layers.execution import Execution


@dataclass(frozen=True)
class BlockSizes:
    heads: int
    head_dim: int
    mlp_dim: int
    epsilon: float

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class DoubleBlockSpec:
    sizes: BlockSizes

    def build(self, run: Execution, rngs: nnx.Rngs) -> nnx.Module:
        from maxtrain.layers.diffusion.flux import DoubleBlock

        return DoubleBlock(self.sizes, run, rngs)


@dataclass(frozen=True)
class SingleBlockSpec:
    sizes: BlockSizes

    def build(self, run: Execution, rngs: nnx.Rngs) -> nnx.Module:
        from maxtrain.layers.diffusion.flux import SingleBlock

        return SingleBlock(self.sizes, run, rngs)


@dataclass(frozen=True)
class WanBlockSpec:
    sizes: BlockSizes
    cross_attention_norm: bool

    def build(self, run: Execution, rngs: nnx.Rngs) -> nnx.Module:
        from maxtrain.layers.diffusion.wan import WanBlock

        return WanBlock(self, run, rngs)
