"""Gemma 2: alternating windows, and norms after each branch as well as before."""

from dataclasses import replace

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.standard import GLOBAL, LOCAL, decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    model = decoder(config, pattern=(LOCAL, GLOBAL), zero_centered_norms=True)
    return replace(model.with_blocks(post_norms=True), embedding_scale=model.width**0.5)
