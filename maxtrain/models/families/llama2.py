"""Llama 2 and 3: the standard decoder."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.standard import decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    return decoder(config).with_router(renormalize=True)
