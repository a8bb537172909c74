"""A workload as every trainer sees it: the keys that they share, and the arithmetic in a step."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from maxtrain import pyconfig
from maxtrain.api import Config
from maxtrain.data.latents.format import LatentFormat
from maxtrain.data.loader import TrainingData
from maxtrain.errors import ConfigError
from maxtrain.models.diffusion.specs import DiffusionSpec
from maxtrain.models.registry import is_diffusion, model_spec

# The keys that every trainer here follows.
SHARED_KEYS = (
    "hardware",
    "steps",
    "decoder_block",
    "base_emb_dim",
    "base_num_query_heads",
    "base_num_kv_heads",
    "head_dim",
    "base_mlp_dim",
    "base_num_decoder_layers",
    "vocab_size",
    "attention_type",
    "sliding_window_size",
    "num_experts",
    "num_experts_per_tok",
    "base_moe_mlp_dim",
    "max_target_length",
    "per_device_batch_size",
)
# The same for FLUX and WAN.
DIFFUSION_KEYS = (
    "hardware",
    "steps",
    "decoder_block",
    "base_emb_dim",
    "base_num_query_heads",
    "head_dim",
    "base_mlp_dim",
    "base_num_decoder_layers",
    "num_single_layers",
    "latent_channels",
    "vae_spatial_factor",
    "vae_temporal_factor",
    "text_dim",
    "pooled_text_dim",
    "rope_axes_dims",
    "guidance_embeds",
    "resolution",
    "height",
    "width",
    "num_frames",
    "max_sequence_length",
    "per_device_batch_size",
)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    arguments: list[str]  # What follows `python -m maxtrain.train`.
    keys: dict[str, Any]  # The resolved values of `SHARED_KEYS`.
    documents: list[list[int]]  # For each row, the lengths of those that are packed into it.

    torch_script: ClassVar[str] = "transformers_train.py"

    @classmethod
    def load(cls, name: str, overrides: Sequence[str]) -> "Workload":
        """The bundled workload `name`. An override that only some trainers would follow is refused."""
        arguments = [f"workloads/{name}.yml", *overrides]
        config, _ = pyconfig.resolve(["compare", *arguments])
        shared = DIFFUSION_KEYS if is_diffusion(config.decoder_block) else SHARED_KEYS
        for override in overrides:
            if override.partition("=")[0] not in (*shared, "tiny", "synthetic_documents_per_row"):
                raise ConfigError(f"The peers cannot follow `{override}`. They follow {', '.join(shared)}.")
        if is_diffusion(config.decoder_block):
            return DiffusionWorkload.of(name, arguments, config)
        if config.decoder_block not in ("llama2", "mistral", "mixtral") or config.attention_type == "mla":
            raise ConfigError(
                "The peers are set up for llama2, mistral and mixtral, without latent attention."
            )
        keys = {key: config[key] for key in SHARED_KEYS}
        if config.num_experts > 1 and config.base_moe_mlp_dim < 0:
            keys["base_moe_mlp_dim"] = config.base_mlp_dim
        return cls(name, arguments, keys, _documents(config))

    @property
    def tokens_per_step(self) -> int:
        return round(self.keys["per_device_batch_size"] * self.keys["max_target_length"])

    @property
    def flops_per_token(self) -> float:
        """Useful matmul work, forward and backward: masked scores and idle experts count for nothing."""
        keys = self.keys
        width, length = keys["base_emb_dim"], keys["max_target_length"]
        query_width = keys["base_num_query_heads"] * keys["head_dim"]
        projections = 2 * width * (query_width + keys["base_num_kv_heads"] * keys["head_dim"])
        window = (
            min(keys["sliding_window_size"], length) if keys["attention_type"] == "local_sliding" else length
        )
        pairs = sum(
            min(position + 1, window) for row in self.documents for size in row for position in range(size)
        )
        mean_keys_seen = pairs / (len(self.documents) * length)
        mlp = 3 * width * keys["base_mlp_dim"]
        if keys["num_experts"] > 1:
            mlp = width * (keys["num_experts"] + 3 * keys["base_moe_mlp_dim"] * keys["num_experts_per_tok"])
        layer = projections + 2 * query_width * mean_keys_seen + mlp
        return 6 * (keys["base_num_decoder_layers"] * layer + width * keys["vocab_size"])


@dataclasses.dataclass(frozen=True)
class DiffusionWorkload(Workload):
    """Each row is one picture or clip."""

    forward_flops: int  # of one row

    torch_script: ClassVar[str] = "diffusers_train.py"

    @classmethod
    def of(cls, name: str, arguments: list[str], config: Config) -> "DiffusionWorkload":
        spec = model_spec(config)
        assert isinstance(spec, DiffusionSpec)
        if config.decoder_block == "flux" and config.base_mlp_dim != 4 * config.base_emb_dim:
            raise ConfigError("In diffusers' FLUX, base_mlp_dim is 4 times base_emb_dim.")
        keys = {key: config[key] for key in DIFFUSION_KEYS} | {"rope_axes_dims": spec.rope_dims}
        token_shape = LatentFormat(config).token_shape
        rows = [list(token_shape)] * math.ceil(config.per_device_batch_size)
        return cls(name, arguments, keys, rows, spec.flops(token_shape))

    @property
    def tokens_per_step(self) -> int:
        return round(self.keys["per_device_batch_size"] * self.documents[0][0])

    @property
    def flops_per_token(self) -> float:
        return 3 * self.forward_flops / self.documents[0][0]


def _documents(config: Config) -> list[list[int]]:
    """Read off the one synthetic batch that maxtrain trains on."""
    rows = math.ceil(config.per_device_batch_size)
    with contextlib.closing(TrainingData(config, None, batch_size=rows, rows=range(rows))) as data:
        return [np.bincount(row)[1:].tolist() for row in next(data)["segment_ids"]]
