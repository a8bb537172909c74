"""From the keys to the fields that every diffusion spec has."""

import math
from typing import Any

from maxtrain.api import Config
from maxtrain.errors import ConfigError
from maxtrain.layers.diffusion.specs import BlockSizes

_TINY_HEAD_DIM = 32
_TINY_SIDE = 4  # tokens
_TINY_STEPS = 200


def common_fields(config: Config) -> dict[str, Any]:
    heads = config.base_num_query_heads
    if config.base_emb_dim != heads * config.head_dim:
        raise ConfigError(
            f"In {config.decoder_block}, base_emb_dim={config.base_emb_dim} must be "
            f"base_num_query_heads={heads} times head_dim={config.head_dim}."
        )
    if len(config.patch_size) != 3:
        raise ConfigError(f"patch_size={list(config.patch_size)} must be [frames, rows, columns].")
    if config.time_embedding_dim % 2:
        raise ConfigError(f"time_embedding_dim={config.time_embedding_dim} must be even.")
    return {
        "sizes": BlockSizes(heads, config.head_dim, config.base_mlp_dim, config.normalization_layer_epsilon),
        "depth": config.base_num_decoder_layers,
        "latent_channels": config.latent_channels,
        "patch": tuple(config.patch_size),
        "text_dim": config.text_dim,
        "time_dim": config.time_embedding_dim,
        "rope_dims": _rope_dims(config),
        "rope_base": config.rope_max_timescale,
        "text_length": config.max_sequence_length,
    }


def tiny_keys(config: Config) -> dict[str, Any]:
    """The latents and the text keep their widths, so that real encoders and caches suit the tiny model."""
    return {
        "base_emb_dim": 4 * _TINY_HEAD_DIM,
        "base_num_query_heads": 4,
        "head_dim": _TINY_HEAD_DIM,
        "base_mlp_dim": 16 * _TINY_HEAD_DIM,
        "base_num_decoder_layers": 2,
        "rope_axes_dims": [],
        **_tiny_size(config),
        "max_sequence_length": min(config.max_sequence_length, 16),
        "steps": config.steps if 0 < config.steps < _TINY_STEPS else _TINY_STEPS,
        "per_device_batch_size": 2,
        "eval_per_device_batch_size": 0,
        "learning_rate": 1e-3,
    }


def _tiny_size(config: Config) -> dict[str, int]:
    """A few tokens each way, whatever the patches and the autoencoder are. What is smaller stays as it is."""
    if len(config.patch_size) != 3:  # `common_fields` refuses it.
        return {}
    frames, rows, columns = config.patch_size
    side = _TINY_SIDE * math.lcm(rows, columns) * config.vae_spatial_factor
    size = {"num_frames": min(config.num_frames, 1 + (3 * frames - 1) * config.vae_temporal_factor)}
    if max(config.height or config.resolution, config.width or config.resolution) > side:
        size |= {"resolution": side, "height": 0, "width": 0}
    return size


def _rope_dims(config: Config) -> tuple[int, ...]:
    dims = tuple(config.rope_axes_dims)
    if not dims:
        side = 2 * (config.head_dim // 6)
        return config.head_dim - 2 * side, side, side
    if len(dims) != 3 or sum(dims) != config.head_dim or any(dim % 2 for dim in dims):
        raise ConfigError(
            f"rope_axes_dims={list(dims)} must be three even numbers that add up to "
            f"head_dim={config.head_dim}."
        )
    return dims
