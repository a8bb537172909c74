"""How diffusers describes each of our families: its classes, and how their options become our keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maxtrain.checkpoints.diffusers.options import Keys, Options, with_defaults
from maxtrain.models.diffusion.specs import DiffusionSpec, FluxSpec, WanSpec


@dataclass(frozen=True)
class DiffusersForm:
    family: str
    spec: type[DiffusionSpec]
    pipelines: tuple[str, ...]  # those that hold the same parts; the first is the one written
    transformer: str
    options: dict[str, tuple[str, Any]]  # those of the transformer that are a key of ours: it, and a default
    only: dict[str, tuple[Any, ...]]  # its options of which we implement just these values
    idle: tuple[str, ...]  # its options that change no result
    read: Callable[[Options, Keys], Keys]  # the other keys, from the given options and the keys so far
    write: Callable[[Keys], Options]  # the other options
    read_autoencoder: Callable[[Options], Keys]
    text_encoders: tuple[str, ...]
    tokenizers: tuple[str, ...]
    shifts_by_size: bool  # whether the pipeline tells its scheduler how large the picture is


_ROPE_BASE = 10_000.0
_FLUX_PATCH = [1, 2, 2]  # FluxPipeline cuts the latents into these, and the transformer sees only tokens


def _read_flux(given: Options, keys: Keys) -> Keys:
    values = with_defaults(given, {"in_channels": 64})["in_channels"]
    patch = [1, 1, 1] if values % math.prod(_FLUX_PATCH) else _FLUX_PATCH
    return {
        "latent_channels": values // math.prod(patch),
        "patch_size": patch,
        "base_mlp_dim": 4 * keys["base_num_query_heads"] * keys["head_dim"],
        "normalization_layer_epsilon": 1e-6,
        "rope_max_timescale": _ROPE_BASE,
        "time_embedding_dim": 256,
        "time_shift": keys["guidance_embeds"],
    }


def _read_flux_autoencoder(given: Options) -> Keys:
    options = with_defaults(given, {"latent_channels": 4, "block_out_channels": [64]})
    return {
        "latent_channels": options["latent_channels"],
        "patch_size": _FLUX_PATCH,
        "vae_spatial_factor": 2 ** (len(options["block_out_channels"]) - 1),
        "vae_temporal_factor": 1,
    }


def _read_wan(given: Options, keys: Keys) -> Keys:
    side = 2 * (keys["head_dim"] // 6)
    return {
        "rope_axes_dims": [keys["head_dim"] - 2 * side, side, side],
        "rope_max_timescale": _ROPE_BASE,
        "vae_temporal_factor": 4,
        "sampler": "unipc",
        "flow_shift": 3.0,
    }


def _read_wan_autoencoder(given: Options) -> Keys:
    defaults = {"z_dim": 16, "dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
    options = with_defaults(given, defaults)
    halvings = len(options["dim_mult"]) - 1
    return {
        "latent_channels": options["z_dim"],
        "vae_spatial_factor": 2**halvings,
        "vae_temporal_factor": 2 ** sum(options["temperal_downsample"][:halvings]),
    }


_FLUX = DiffusersForm(
    family="flux",
    spec=FluxSpec,
    pipelines=("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline"),
    transformer="FluxTransformer2DModel",
    options={
        "num_attention_heads": ("base_num_query_heads", 24),
        "attention_head_dim": ("head_dim", 128),
        "num_layers": ("base_num_decoder_layers", 19),
        "num_single_layers": ("num_single_layers", 38),
        "joint_attention_dim": ("text_dim", 4096),
        "pooled_projection_dim": ("pooled_text_dim", 768),
        "guidance_embeds": ("guidance_embeds", False),
        "axes_dims_rope": ("rope_axes_dims", [16, 56, 56]),
    },
    only={"patch_size": (1,)},
    idle=(),
    read=_read_flux,
    write=lambda keys: {"in_channels": keys["latent_channels"] * math.prod(keys["patch_size"])},
    read_autoencoder=_read_flux_autoencoder,
    text_encoders=("text_encoder", "text_encoder_2"),
    tokenizers=("tokenizer", "tokenizer_2"),
    shifts_by_size=True,
)
_WAN = DiffusersForm(
    family="wan",
    spec=WanSpec,
    pipelines=("WanPipeline", "WanVideoToVideoPipeline"),
    transformer="WanTransformer3DModel",
    options={
        "num_attention_heads": ("base_num_query_heads", 40),
        "attention_head_dim": ("head_dim", 128),
        "num_layers": ("base_num_decoder_layers", 40),
        "in_channels": ("latent_channels", 16),
        "patch_size": ("patch_size", [1, 2, 2]),
        "text_dim": ("text_dim", 4096),
        "freq_dim": ("time_embedding_dim", 256),
        "ffn_dim": ("base_mlp_dim", 13824),
        "cross_attn_norm": ("cross_attention_norm", True),
        "eps": ("normalization_layer_epsilon", 1e-6),
    },
    only={"image_dim": (None,), "added_kv_proj_dim": (None,)},
    idle=("qk_norm", "rope_max_seq_len", "pos_embed_seq_len"),
    read=_read_wan,
    write=lambda keys: {"out_channels": keys["latent_channels"]},
    read_autoencoder=_read_wan_autoencoder,
    text_encoders=("text_encoder",),
    tokenizers=("tokenizer",),
    shifts_by_size=False,
)
FORMS = {form.family: form for form in (_FLUX, _WAN)}
