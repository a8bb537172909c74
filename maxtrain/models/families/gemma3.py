"""Gemma 3's text tower: five sliding layers to each global one, and norms on queries and keys."""

from dataclasses import replace

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.standard import GLOBAL, LOCAL, decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    model = decoder(config, pattern=(LOCAL,) * 5 + (GLOBAL,), zero_centered_norms=True)
    model = model.with_blocks(post_norms=True).with_attention(qk_norm=model.norm)
    return replace(model, embedding_scale=model.width**0.5)
