"""Mistral: Llama, with every layer sliding if there is a window."""

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models.hf_form import HfForm, Keys, Options
from maxtrain.models.standard import GLOBAL, LOCAL, decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    kind = LOCAL if config.sliding_window_size else GLOBAL
    return decoder(config, pattern=(kind,)).with_router(renormalize=True)


def _write(keys: Keys) -> Options:
    # transformers takes any config that has `layer_types` for a Ministral, which must have a window.
    if len(set(keys["layer_types"])) == 1:
        return {"layer_types": None}
    return {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}


SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
HF = HfForm(
    "mistral",
    "MistralForCausalLM",
    options=SIZES | {"sliding_window": 4096, "layer_types": None},
    write=_write,
    other_types=("ministral",),
)
