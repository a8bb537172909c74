"""Mistral: Llama, with every layer sliding if there is a window."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.standard import GLOBAL, LOCAL, decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    kind = LOCAL if config.sliding_window_size else GLOBAL
    return decoder(config, pattern=(kind,)).with_router(renormalize=True)
