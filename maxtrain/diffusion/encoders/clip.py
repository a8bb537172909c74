"""CLIP's text model, from which FLUX takes one vector that sums up a prompt."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from maxtrain.checkpoints.huggingface.files import Tensor
from maxtrain.diffusion.encoders.architecture import Architecture, TokenId
from maxtrain.diffusion.encoders.device import computing, load
from maxtrain.diffusion.encoders.layers import (
    ACTIVATIONS,
    Activation,
    Tokens,
    attend_text,
    linear,
    standardize,
)
from maxtrain.diffusion.encoders.weights import Shape, Weights, shapes_used_by

_EMBEDDING = "embeddings.token_embedding.weight"
_POSITIONS = "embeddings.position_embedding.weight"
_UNUSED = ("embeddings.position_ids", "text_projection.weight")
_USUAL_EOS = TokenId(49407)
_WRONG_EOS = 2  # The published configs say this, though their EOS is the highest id.


@dataclass(frozen=True)
class Clip(Architecture):
    vocab_size: int = 49408
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    max_position_embeddings: int = 77
    hidden_act: Activation = "quick_gelu"
    layer_norm_eps: float = 1e-5
    eos_token_id: TokenId = _USUAL_EOS

    def contradiction(self) -> str:
        if self.hidden_size % self.num_attention_heads:
            return (
                f"num_attention_heads={self.num_attention_heads} must divide hidden_size={self.hidden_size}"
            )
        return ""

    def usual_name(self, stored: str) -> str | None:
        name = stored.removeprefix("text_model.")
        return None if name in _UNUSED else name

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            _EMBEDDING: (self.vocab_size, self.hidden_size),
            _POSITIONS: (self.max_position_embeddings, self.hidden_size),
            "final_layer_norm.weight": (self.hidden_size,),
            "final_layer_norm.bias": (self.hidden_size,),
        }
        block = shapes_used_by(lambda weights: self.block(weights, jnp.zeros((1, self.hidden_size))))
        for index in range(self.num_hidden_layers):
            shapes |= {f"encoder.layers.{index}.{name}": shape for name, shape in block.items()}
        return shapes

    def block(self, weights: Weights, x: Tokens) -> Tokens:
        width = self.hidden_size
        attention = weights / "self_attn"
        normed = self.norm(weights / "layer_norm1", x)
        query, key, value = (linear(attention / f"{name}_proj", normed, width) for name in "qkv")
        query /= math.sqrt(width // self.num_attention_heads)
        causal = jnp.where(jnp.tri(len(x), dtype=bool), 0, -jnp.inf)
        attended = attend_text(query, key, value, self.num_attention_heads, causal)
        x += linear(attention / "out_proj", attended, width)

        hidden = linear(weights / "mlp.fc1", self.norm(weights / "layer_norm2", x), self.intermediate_size)
        return x + linear(weights / "mlp.fc2", ACTIVATIONS[self.hidden_act](hidden), width)

    def norm(self, weights: Weights, x: Tokens) -> Tokens:
        normed = standardize(x, (-1,), self.layer_norm_eps)
        return normed * weights.get("weight", self.hidden_size) + weights.get("bias", self.hidden_size)

    def pooled_position(self, ids: Int[np.ndarray, " length"]) -> int:
        """That of the first EOS."""
        if self.eos_token_id == _WRONG_EOS:
            return int(ids.argmax())
        return int((ids == self.eos_token_id).argmax())


class ClipEncoder:
    """It is small, so it is held in float32 at any `dtype`."""

    def __init__(self, clip: Clip, tensors: Mapping[str, Tensor], dtype: str):
        self._clip = clip
        self._dtype = dtype
        self._embedding = tensors[_EMBEDDING].read()
        self._positions = np.array(tensors[_POSITIONS].read(), np.float32)
        self._final_norm = _load_under("final_layer_norm.", tensors)
        self._blocks = [
            _load_under(f"encoder.layers.{index}.", tensors) for index in range(clip.num_hidden_layers)
        ]

    def __call__(self, ids: Int[np.ndarray, " length"]) -> Float[np.ndarray, " width"]:
        embedded = np.asarray(self._embedding[ids], np.float32) + self._positions[: len(ids)]
        with computing(self._dtype):
            x = jax.device_put(embedded, self._final_norm["weight"].sharding)
            for arrays in self._blocks:
                x = _block(self._clip, arrays, x)
            return np.asarray(_norm(self._clip, self._final_norm, x))[self._clip.pooled_position(ids)]


def _load_under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): load(tensors[name], "float32") for name in names}


@functools.partial(jax.jit, static_argnames="clip")
def _block(clip: Clip, arrays: dict[str, Array], x: Tokens) -> Tokens:
    return clip.block(Weights.of(arrays), x)


@functools.partial(jax.jit, static_argnames="clip")
def _norm(clip: Clip, arrays: dict[str, Array], x: Tokens) -> Tokens:
    return clip.norm(Weights.of(arrays), x)
