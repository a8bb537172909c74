"""DeepSeek-V2: latent attention and shared experts."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.standard import LATENT, decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    # Its `mlp_bias` reaches the dense and shared MLPs only.
    return decoder(config, pattern=(LATENT,)).with_experts(bias=False)
