"""FLUX.1: double blocks with separate weights for the text and the image, then single ones for both."""

from typing import Any

from maxtrain.api import Config
from maxtrain.errors import ConfigError
from maxtrain.models.diffusion.keys import common_fields, tiny_keys
from maxtrain.models.diffusion.specs import FLOW_MATCHING, FluxSpec

OBJECTIVE = FLOW_MATCHING


def spec(config: Config) -> FluxSpec:
    if config.num_frames > 1:
        raise ConfigError("FLUX makes single pictures, so num_frames must be 1. For clips, use WAN.")
    return FluxSpec(
        **common_fields(config),
        single_depth=config.num_single_layers,
        pooled_dim=config.pooled_text_dim,
        guidance=config.guidance_embeds,
    )


def tiny(config: Config) -> dict[str, Any]:
    return tiny_keys(config) | {"num_single_layers": min(config.num_single_layers, 2)}
