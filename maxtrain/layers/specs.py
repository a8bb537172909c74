"""Architecture as data: one small frozen spec per layer.

The specs live apart from their layers so that an architecture can be built, compared and
refused before JAX is imported. `None` or `False` means that a feature is absent, and then
its layer emits no operation for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    zero_centered: bool = False  # the weight w acts as 1 + w


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...] = field(repr=False)  # radians per position, one per rotated pair
    magnitude: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not one from each half


@dataclass(frozen=True)
class LatentSpec:
    """Keys and values are expanded from one small vector per token."""

    query_rank: int | None
    kv_rank: int
    rope_dim: int  # the last dimensions of a head, whose key all heads share
    value_dim: int
    norm: NormSpec


@dataclass(frozen=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int | None = None  # keys seen, the query's own among them
    soft_cap: float | None = None
    sinks: bool = False
    bias: bool = False
    qk_norm: NormSpec | None = None
    value_norm: NormSpec | None = None  # has no weight
    shared_kv: bool = False  # values come from the key projection
    latent: LatentSpec | None = None

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim


@dataclass(frozen=True)
class MlpSpec:
    """down(activation(gate) * (up + up_offset)), with gate <= limit and |up| <= limit."""

    hidden: int
    activation: str
    bias: bool = False
    limit: float | None = None
    up_offset: float = 0.0


@dataclass(frozen=True)
class RouterSpec:
    experts: int
    top_k: int
    renormalize: bool
    scale: float = 1.0
    bias: bool = False
    groups: tuple[int, int] | None = None  # how many there are, and how many a token may use
    input_norm: NormSpec | None = None  # reads the residual stream through a norm of its own
    expert_scales: bool = False


@dataclass(frozen=True)
class MoeSpec:
    router: RouterSpec
    expert: MlpSpec


@dataclass(frozen=True)
class BlockSpec:
    """With both `mlp` and `moe`, their outputs are added: the MLP is the shared expert."""

    width: int
    norm: NormSpec
    attention: AttentionSpec
    mlp: MlpSpec | None
    moe: MoeSpec | None = None
    post_norms: bool = False
    branch_norms: bool = False  # `mlp` and `moe` each have their own norms, before and after
    output_scale: bool = False  # a stored scalar that is not trained


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    norm: NormSpec
    layers: tuple[BlockSpec, ...]
    tied_head: bool = False
    embedding_scale: float | None = None
    logit_cap: float | None = None

    def map_blocks(self, change: Callable[[BlockSpec], BlockSpec]) -> "ModelSpec":
        return replace(self, layers=tuple(change(block) for block in self.layers))

    def with_blocks(self, **fields: Any) -> "ModelSpec":
        return self.map_blocks(lambda block: replace(block, **fields))

    def with_attention(self, **fields: Any) -> "ModelSpec":
        return self.map_blocks(lambda block: replace(block, attention=replace(block.attention, **fields)))

    def with_router(self, **fields: Any) -> "ModelSpec":
        return self._map_moe(lambda moe: replace(moe, router=replace(moe.router, **fields)))

    def with_experts(self, **fields: Any) -> "ModelSpec":
        return self._map_moe(lambda moe: replace(moe, expert=replace(moe.expert, **fields)))

    def _map_moe(self, change: Callable[[MoeSpec], MoeSpec]) -> "ModelSpec":
        return self.map_blocks(lambda block: replace(block, moe=change(block.moe)) if block.moe else block)
