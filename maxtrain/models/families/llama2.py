"""Llama 2 and 3: the standard decoder."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.hf_form import HfForm
from maxtrain.models.standard import decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    return decoder(config).with_router(renormalize=True)


HF = HfForm(
    "llama", "LlamaForCausalLM", options={"attention_bias": False, "mlp_bias": False}, heads_divide_width=True
)
