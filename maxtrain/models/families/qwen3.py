"""Qwen3: norms on each head's query and key."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.standard import decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    model = decoder(config)
    return model.with_attention(qk_norm=model.norm)
