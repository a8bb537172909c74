"""WAN 2.1's autoencoder, which diffusers calls AutoencoderKLWan. No frame depends on a later one."""

import itertools
import math
from dataclasses import dataclass
from typing import Literal

import einops
import jax
import jax.numpy as jnp
from jax import lax

from maxtrain.diffusion.encoders import layers
from maxtrain.diffusion.encoders.history import History
from maxtrain.diffusion.encoders.layers import Frames, convolve
from maxtrain.diffusion.encoders.vae import Vae
from maxtrain.diffusion.encoders.weights import Weights

_PUBLISHED_MEAN = (
    *(-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508),
    *(0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921),
)
_PUBLISHED_STD = (
    *(2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743),
    *(3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916),
)
_SHORTEST_NORM = 1e-12


@dataclass(frozen=True)
class VideoVae(Vae):
    is_residual: Literal[False] = False  # This and the next are WAN 2.2's.
    patch_size: Literal[None, 1] = None
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    base_dim: int = 96
    decoder_base_dim: int | None = None
    z_dim: int = 16
    dim_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    attn_scales: tuple[float, ...] = ()
    temperal_downsample: tuple[bool, ...] = (False, True, True)  # spelled as in the files
    latents_mean: tuple[float, ...] = _PUBLISHED_MEAN
    latents_std: tuple[float, ...] = _PUBLISHED_STD

    @property
    def channels(self) -> int:
        return self.z_dim

    @property
    def spatial_factor(self) -> int:
        return 2**self._halvings

    @property
    def temporal_factor(self) -> int:
        return 2 ** sum(self.temperal_downsample[: self._halvings])

    @property
    def _halvings(self) -> int:
        return len(self.dim_mult) - 1

    def contradiction(self) -> str:
        in_time = self.temperal_downsample
        decoder_factor = 2 ** sum(in_time[::-1][: self._halvings])
        if not 0 <= self._halvings <= len(in_time) or decoder_factor != self.temporal_factor:
            return f"temperal_downsample must have one entry fewer than dim_mult={list(self.dim_mult)}"
        if {len(self.latents_mean), len(self.latents_std)} != {self.z_dim}:
            return f"latents_mean and latents_std must each have z_dim={self.z_dim} entries"
        if not all(self.latents_std):
            return "latents_std must not hold 0"
        return ""

    def encode(self, weights: Weights, history: History, pixels: Frames) -> Frames:
        encoder = weights / "encoder"
        blocks = (encoder / "down_blocks" / index for index in itertools.count())
        x = _causal(encoder / "conv_in", history, pixels, self.base_dim)
        for level, multiple in enumerate(self.dim_mult):
            for _ in range(self.num_res_blocks):
                x = _residual(next(blocks), history, x, self.base_dim * multiple)
                if 0.5**level in self.attn_scales:
                    x = _attention(next(blocks), x)
            if level < self._halvings:
                block = next(blocks)
                x = layers.halve(block / "resample.1", x)
                if self.temperal_downsample[level]:
                    x = _halve_frames(block / "time_conv", history, x)
        x = _middle(encoder / "mid_block", history, x)
        moments = _output(encoder, history, x, 2 * self.z_dim)
        mean = _pointwise(weights / "quant_conv", moments, 2 * self.z_dim)[..., : self.z_dim]
        return (mean - jnp.array(self.latents_mean)) / jnp.array(self.latents_std)

    def decode(self, weights: Weights, history: History, latents: Frames) -> Frames:
        decoder = weights / "decoder"
        widths = [(self.decoder_base_dim or self.base_dim) * multiple for multiple in self.dim_mult[::-1]]
        x = latents * jnp.array(self.latents_std) + jnp.array(self.latents_mean)
        x = _pointwise(weights / "post_quant_conv", x, self.z_dim)
        x = _causal(decoder / "conv_in", history, x, widths[0])
        x = _middle(decoder / "mid_block", history, x)
        for level, width in enumerate(widths):
            block = decoder / "up_blocks" / level
            for index in range(self.num_res_blocks + 1):
                x = _residual(block / "resnets" / index, history, x, width)
            if level < self._halvings:
                if self.temperal_downsample[-1 - level]:
                    x = _double_frames(block / "upsamplers.0.time_conv", history, x)
                x = layers.double(block / "upsamplers.0.resample.1", x, width // 2)
        return _output(decoder, history, x, self.out_channels)


def _middle(weights: Weights, history: History, x: Frames) -> Frames:
    x = _residual(weights / "resnets.0", history, x, x.shape[-1])
    x = _attention(weights / "attentions.0", x)
    return _residual(weights / "resnets.1", history, x, x.shape[-1])


def _residual(weights: Weights, history: History, x: Frames, width: int) -> Frames:
    branch = _causal(weights / "conv1", history, jax.nn.silu(_norm(weights / "norm1", x)), width)
    branch = _causal(weights / "conv2", history, jax.nn.silu(_norm(weights / "norm2", branch)), width)
    if x.shape[-1] != width:
        x = _pointwise(weights / "conv_shortcut", x, width)
    return x + branch


def _attention(weights: Weights, x: Frames) -> Frames:
    width = x.shape[-1]
    joined = convolve(weights / "to_qkv", _norm(weights / "norm", x, stored_axes=2), 3 * width, side=1)
    attended = layers.attend_within_frames(*jnp.split(joined, 3, axis=-1))
    return x + convolve(weights / "proj", attended, width, side=1)


def _output(weights: Weights, history: History, x: Frames, channels: int) -> Frames:
    return _causal(weights / "conv_out", history, jax.nn.silu(_norm(weights / "norm_out", x)), channels)


def _norm(weights: Weights, x: Frames, stored_axes: int = 3) -> Frames:
    """Over the channels. The scale is stored with an axis of length 1 for each side, and for time."""
    width = x.shape[-1]
    scale = weights.get("gamma", width, *(1,) * stored_axes).ravel()
    length = jnp.linalg.norm(x, axis=-1, keepdims=True)
    return x / jnp.maximum(length, _SHORTEST_NORM) * math.sqrt(width) * scale


def _halve_frames(weights: Weights, history: History, x: Frames) -> Frames:
    """A clip's first frame passes as it is."""
    extended = history.prepend(weights.prefix, x, 1)
    if history.is_first_piece:
        return x
    return _convolve_in_time(weights, extended, x.shape[-1], frames=3, side=1, stride=2)


def _double_frames(weights: Weights, history: History, x: Frames) -> Frames:
    """A clip's first frame passes as it is, and the others see zeros in its place."""
    if history.is_first_piece:
        history.prepend(weights.prefix, jnp.zeros_like(x), 2)
        return x
    pairs = _causal(weights, history, x, 2 * x.shape[-1], side=1)
    return einops.rearrange(pairs, "f h w (two c) -> (f two) h w c", two=2)


def _causal(weights: Weights, history: History, x: Frames, channels: int, side: int = 3) -> Frames:
    return _convolve_in_time(weights, history.prepend(weights.prefix, x, 2), channels, frames=3, side=side)


def _pointwise(weights: Weights, x: Frames, channels: int) -> Frames:
    return _convolve_in_time(weights, x, channels, frames=1, side=1)


def _convolve_in_time(
    weights: Weights, x: Frames, channels: int, frames: int, side: int, stride: int = 1
) -> Frames:
    """Only the sides are padded."""
    kernel = weights.get("weight", channels, x.shape[-1], frames, side, side)
    padding = [(0, 0), (side // 2, side // 2), (side // 2, side // 2)]
    layout = ("NDHWC", "OIDHW", "NDHWC")
    y = lax.conv_general_dilated(x[None], kernel, (stride, 1, 1), padding, dimension_numbers=layout)
    return y[0] + weights.get("bias", channels)
