"""The layers that several encoders share. Weights keep PyTorch's layout, and activations are float32."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from maxtrain.diffusion.encoders.weights import Weights

Frames = Float[Array, "frames height width channels"]
Tokens = Float[Array, "length width"]

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "mish", "relu", "silu", "swish"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}
_MOST_SCORES = 2**24  # held at once for a frame; a picture of 1024 by 1024 has 16 times as many


def linear(weights: Weights, x: Array, width: int, bias: bool = True) -> Array:
    """The operands have the type that the matrix is held in."""
    matrix = weights.get("weight", width, x.shape[-1])
    y = jnp.einsum("...i,oi->...o", x.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32)
    if bias:
        y += weights.get("bias", width)
    return y


def standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred * centred, axes, keepdims=True) + epsilon)


def convolve(weights: Weights, x: Frames, channels: int, side: int = 3) -> Frames:
    """Within each frame, which keeps its size."""
    return _convolve(weights, x, channels, side, 1, (side // 2, side // 2))


def halve(weights: Weights, x: Frames) -> Frames:
    """Only the bottom and the right are padded."""
    return _convolve(weights, x, x.shape[-1], 3, 2, (0, 1))


def double(weights: Weights, x: Frames, channels: int) -> Frames:
    return convolve(weights, x.repeat(2, axis=1).repeat(2, axis=2), channels)


def _convolve(
    weights: Weights, x: Frames, channels: int, side: int, stride: int, padding: tuple[int, int]
) -> Frames:
    kernel = weights.get("weight", channels, x.shape[-1], side, side)
    layout = ("NHWC", "OIHW", "NHWC")
    y = lax.conv_general_dilated(x, kernel, (stride, stride), (padding, padding), dimension_numbers=layout)
    return y + weights.get("bias", channels)


def attend_within_frames(query: Frames, key: Frames, value: Frames) -> Frames:
    """One head. The queries go in groups, since a large frame has too many scores to hold."""
    frames, height, width, channels = query.shape
    positions = height * width
    group = max(1, min(positions, _MOST_SCORES // positions))

    def attend_frame(queries: Tokens, keys: Tokens, values: Tokens) -> Tokens:
        def attend_one(one: Array) -> Array:
            return jax.nn.softmax(one @ keys.T / math.sqrt(channels)) @ values

        return lax.map(attend_one, queries, batch_size=group)

    flat = [x.reshape(frames, positions, channels) for x in (query, key, value)]
    return jax.vmap(attend_frame)(*flat).reshape(query.shape)


def attend_text(
    query: Tokens, key: Tokens, value: Tokens, heads: int, bias: Float[Array, "*#heads length length"]
) -> Tokens:
    """The scores are not scaled, and `bias` is added to them."""
    length = len(query)
    query, key, value = (x.reshape(length, heads, -1) for x in (query, key, value))
    scores = jnp.einsum("qhd,khd->hqk", query, key) + bias
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), value).reshape(length, -1)
