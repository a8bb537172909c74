"""The encoder half of T5, which FLUX uses, and of UMT5, which WAN uses."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from maxtrain.checkpoints.huggingface.files import Tensor
from maxtrain.diffusion.encoders.architecture import Architecture
from maxtrain.diffusion.encoders.device import computing, load
from maxtrain.diffusion.encoders.layers import ACTIVATIONS, Activation, Tokens, attend_text, linear
from maxtrain.diffusion.encoders.weights import Shape, Weights, shapes_used_by

_EMBEDDING = "encoder.embed_tokens.weight"
_FINAL_NORM = "encoder.final_layer_norm.weight"
_POSITION_BIAS = "layer.0.SelfAttention.relative_attention_bias.weight"


@dataclass(frozen=True)
class T5(Architecture):
    shares_position_bias: ClassVar[bool] = True

    is_decoder: Literal[False] = False
    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: Activation | None = None  # This and the next win over `feed_forward_proj`.
    is_gated_act: bool | None = None

    @property
    def activation(self) -> str:
        if self.dense_act_fn:
            return self.dense_act_fn
        if self.feed_forward_proj == "gated-gelu":
            return "gelu_new"
        return self.feed_forward_proj.removeprefix("gated-")

    @property
    def is_gated(self) -> bool:
        if self.is_gated_act is None:
            return self.feed_forward_proj.startswith("gated-")
        return self.is_gated_act

    def contradiction(self) -> str:
        if self.activation not in ACTIVATIONS:
            return f"feed_forward_proj={self.feed_forward_proj} must name one of {', '.join(ACTIVATIONS)}"
        if not 0 < self.relative_attention_num_buckets // 4 < self.relative_attention_max_distance:
            return (
                "relative_attention_num_buckets must be at least 4, "
                "and less than 4 times relative_attention_max_distance"
            )
        return ""

    def usual_name(self, stored: str) -> str | None:
        if stored.startswith(("decoder.", "lm_head.")):
            return None
        return _EMBEDDING if stored == "shared.weight" else stored

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {_EMBEDDING: (self.vocab_size, self.d_model), _FINAL_NORM: (self.d_model,)}
        block = self.block_shapes()
        for index in range(self.num_layers):
            shapes |= {self.stored_name(index, name): shape for name, shape in block.items()}
        return shapes

    def block_shapes(self) -> dict[str, Shape]:
        return shapes_used_by(
            lambda weights: self.block(weights, jnp.zeros((1, self.d_model)), jnp.ones(1, bool))
        )

    def stored_name(self, block: int, name: str) -> str:
        if name == _POSITION_BIAS and self.shares_position_bias:
            block = 0
        return f"encoder.block.{block}.{name}"

    def block(self, weights: Weights, x: Tokens, visible: Bool[Array, " length"]) -> Tokens:
        table = weights.get(_POSITION_BIAS, self.relative_attention_num_buckets, self.num_heads)
        positions = jnp.arange(len(x))
        offsets = positions[None, :] - positions[:, None]
        by_offset = table[self.buckets(np.arange(1 - len(x), len(x)))].T
        bias = jnp.where(visible, by_offset[:, offsets + len(x) - 1], -jnp.inf)

        attention = weights / "layer.0.SelfAttention"
        normed = self.norm(weights.get("layer.0.layer_norm.weight", self.d_model), x)
        width = self.num_heads * self.d_kv
        query, key, value = (linear(attention / name, normed, width, bias=False) for name in "qkv")
        attended = attend_text(query, key, value, self.num_heads, bias)
        x += linear(attention / "o", attended, self.d_model, bias=False)

        normed = self.norm(weights.get("layer.1.layer_norm.weight", self.d_model), x)
        return x + self._mlp(weights / "layer.1.DenseReluDense", normed)

    def norm(self, scale: Array, x: Tokens) -> Tokens:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.layer_norm_epsilon) * scale

    def buckets(self, offsets: Int[np.ndarray, " count"]) -> Int[np.ndarray, " count"]:
        """Keys before and after the query have half of the buckets each. Far ones share theirs."""
        half = self.relative_attention_num_buckets // 2
        near = half // 2
        distances = np.abs(offsets)
        # In float32, since that is how transformers rounds a distance on the edge of two buckets.
        ratios = np.maximum(distances, near).astype(np.float32) / near
        logarithms = np.log(ratios, dtype=np.float64).astype(np.float32)
        steps = logarithms / math.log(self.relative_attention_max_distance / near) * (half - near)
        far = np.minimum(near + steps.astype(int), half - 1)
        return half * (offsets > 0) + np.where(distances < near, distances, far)

    def _mlp(self, weights: Weights, x: Tokens) -> Tokens:
        activation = ACTIVATIONS[self.activation]
        if self.is_gated:
            gate = activation(linear(weights / "wi_0", x, self.d_ff, bias=False))
            hidden = gate * linear(weights / "wi_1", x, self.d_ff, bias=False)
        else:
            hidden = activation(linear(weights / "wi", x, self.d_ff, bias=False))
        return linear(weights / "wo", hidden, self.d_model, bias=False)


@dataclass(frozen=True)
class Umt5(T5):
    shares_position_bias: ClassVar[bool] = False

    vocab_size: int = 250112
    d_ff: int = 1024
    num_layers: int = 8
    num_heads: int = 6
    feed_forward_proj: str = "gated-gelu"


class T5Encoder:
    """Its matrices are held in `dtype`. Its embedding, up to a billion values, stays in its file."""

    def __init__(self, t5: T5, tensors: Mapping[str, Tensor], dtype: str):
        self._t5 = t5
        self._dtype = dtype
        self._embedding = tensors[_EMBEDDING].read()
        self._final_scale = load(tensors[_FINAL_NORM], "float32")
        names = t5.block_shapes()
        dtypes = {name: "float32" if "norm" in name or name == _POSITION_BIAS else dtype for name in names}
        self._blocks = [
            {name: load(tensors[t5.stored_name(index, name)], dtypes[name]) for name in names}
            for index in range(t5.num_layers)
        ]

    def __call__(
        self, ids: Int[np.ndarray, " length"], visible: Bool[np.ndarray, " length"]
    ) -> Float[np.ndarray, "length width"]:
        with computing(self._dtype):
            x = jax.device_put(np.asarray(self._embedding[ids], np.float32), self._final_scale.sharding)
            for arrays in self._blocks:
                x = _block(self._t5, arrays, x, visible)
            return np.asarray(_norm(self._t5, self._final_scale, x))


@functools.partial(jax.jit, static_argnames="t5")
def _block(t5: T5, arrays: dict[str, Array], x: Tokens, visible: Bool[Array, " length"]) -> Tokens:
    return t5.block(Weights.of(arrays), x, visible)


_norm = jax.jit(T5.norm, static_argnums=0)
