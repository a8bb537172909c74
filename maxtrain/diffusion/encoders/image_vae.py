"""FLUX's autoencoder, which diffusers calls AutoencoderKL."""

import re
from dataclasses import dataclass
from typing import Literal

import jax

from maxtrain.diffusion.encoders import layers
from maxtrain.diffusion.encoders.history import History
from maxtrain.diffusion.encoders.layers import ACTIVATIONS, Activation, Frames, convolve, linear
from maxtrain.diffusion.encoders.vae import Vae
from maxtrain.diffusion.encoders.weights import Weights

_EPSILON = 1e-6
_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@dataclass(frozen=True)
class ImageVae(Vae):
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    down_block_types: tuple[Literal["DownEncoderBlock2D"], ...] = ("DownEncoderBlock2D",)
    up_block_types: tuple[Literal["UpDecoderBlock2D"], ...] = ("UpDecoderBlock2D",)
    block_out_channels: tuple[int, ...] = (64,)
    layers_per_block: int = 1
    act_fn: Activation = "silu"
    latent_channels: int = 4
    norm_num_groups: int = 32
    scaling_factor: float = 0.18215
    shift_factor: float | None = None
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    mid_block_add_attention: bool = True

    @property
    def channels(self) -> int:
        return self.latent_channels

    @property
    def spatial_factor(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)

    @property
    def temporal_factor(self) -> int:
        return 1

    def contradiction(self) -> str:
        widths = self.block_out_channels
        if not widths or {len(self.down_block_types), len(self.up_block_types)} != {len(widths)}:
            return "down_block_types, up_block_types and block_out_channels must each list every level"
        if any(width % self.norm_num_groups for width in widths):
            return f"norm_num_groups={self.norm_num_groups} must divide block_out_channels={list(widths)}"
        if not self.scaling_factor:
            return "scaling_factor must not be 0"
        return ""

    def usual_name(self, stored: str) -> str | None:
        match = re.fullmatch(r"(.*\.attentions\.0)\.(\w+)\.(weight|bias)", stored)
        if match and match[2] in _OLD_ATTENTION_NAMES:
            return f"{match[1]}.{_OLD_ATTENTION_NAMES[match[2]]}.{match[3]}"
        return stored

    def encode(self, weights: Weights, history: History, pixels: Frames) -> Frames:
        encoder = weights / "encoder"
        widths = self.block_out_channels
        x = convolve(encoder / "conv_in", pixels, widths[0])
        for level, width in enumerate(widths):
            block = encoder / "down_blocks" / level
            for index in range(self.layers_per_block):
                x = self._residual(block / "resnets" / index, x, width)
            if level < len(widths) - 1:
                x = layers.halve(block / "downsamplers.0.conv", x)
        x = self._middle(encoder / "mid_block", x)
        moments = self._output(encoder, x, 2 * self.channels)
        if self.use_quant_conv:
            moments = convolve(weights / "quant_conv", moments, 2 * self.channels, side=1)
        mean = moments[..., : self.channels]
        return (mean - (self.shift_factor or 0)) * self.scaling_factor

    def decode(self, weights: Weights, history: History, latents: Frames) -> Frames:
        decoder = weights / "decoder"
        widths = self.block_out_channels[::-1]
        x = latents / self.scaling_factor + (self.shift_factor or 0)
        if self.use_post_quant_conv:
            x = convolve(weights / "post_quant_conv", x, self.channels, side=1)
        x = convolve(decoder / "conv_in", x, widths[0])
        x = self._middle(decoder / "mid_block", x)
        for level, width in enumerate(widths):
            block = decoder / "up_blocks" / level
            for index in range(self.layers_per_block + 1):
                x = self._residual(block / "resnets" / index, x, width)
            if level < len(widths) - 1:
                x = layers.double(block / "upsamplers.0.conv", x, width)
        return self._output(decoder, x, self.out_channels)

    def _middle(self, weights: Weights, x: Frames) -> Frames:
        width = x.shape[-1]
        x = self._residual(weights / "resnets.0", x, width)
        if self.mid_block_add_attention:
            attention = weights / "attentions.0"
            normed = self._norm(attention / "group_norm", x)
            query, key, value = (linear(attention / name, normed, width) for name in ("to_q", "to_k", "to_v"))
            x += linear(attention / "to_out.0", layers.attend_within_frames(query, key, value), width)
        return self._residual(weights / "resnets.1", x, width)

    def _residual(self, weights: Weights, x: Frames, width: int) -> Frames:
        activation = ACTIVATIONS[self.act_fn]
        branch = convolve(weights / "conv1", activation(self._norm(weights / "norm1", x)), width)
        branch = convolve(weights / "conv2", activation(self._norm(weights / "norm2", branch)), width)
        if x.shape[-1] != width:
            x = convolve(weights / "conv_shortcut", x, width, side=1)
        return x + branch

    def _output(self, weights: Weights, x: Frames, channels: int) -> Frames:
        return convolve(weights / "conv_out", jax.nn.silu(self._norm(weights / "conv_norm_out", x)), channels)

    def _norm(self, weights: Weights, x: Frames) -> Frames:
        frames, _, _, width = x.shape
        groups = x.reshape(frames, -1, self.norm_num_groups, width // self.norm_num_groups)
        normed = layers.standardize(groups, (1, 3), _EPSILON)
        return normed.reshape(x.shape) * weights.get("weight", width) + weights.get("bias", width)
