"""Qwen3 with experts."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.families import qwen3


def spec(config: FrozenConfigDict) -> ModelSpec:
    return qwen3.spec(config)
