"""Mixtral: Mistral with experts."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.families import mistral


def spec(config: FrozenConfigDict) -> ModelSpec:
    return mistral.spec(config)
