"""gpt-oss: alternating windows, attention sinks, and a clamped gate."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.standard import GLOBAL, LOCAL, decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    model = decoder(config, pattern=(LOCAL, GLOBAL)).with_attention(sinks=True)
    return model.with_router(renormalize=True, bias=True).with_experts(up_offset=1.0)
