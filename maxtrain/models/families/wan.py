"""WAN 2.1, text to video: blocks with self-attention over the clip, and cross-attention to the text."""

from typing import Any

from maxtrain.api import Config
from maxtrain.models.diffusion.keys import common_fields, tiny_keys
from maxtrain.models.diffusion.specs import FLOW_MATCHING, WanSpec

OBJECTIVE = FLOW_MATCHING


def spec(config: Config) -> WanSpec:
    return WanSpec(**common_fields(config), cross_attention_norm=config.cross_attention_norm)


def tiny(config: Config) -> dict[str, Any]:
    return tiny_keys(config)
