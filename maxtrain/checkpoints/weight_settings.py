"""The keys that say which weights a model gets."""

from dataclasses import dataclass, field

from maxtrain.models.adapter_spec import AdapterSpec
from maxtrain.settings import Settings


@dataclass(frozen=True)
class WeightSettings(Settings):
    hf_model: str
    hf_access_token: str = field(repr=False)
    hf_revision: str
    load_parameters_path: str
    load_full_state_path: str
    init_weights_seed: int
    use_ema: bool
    adapter: AdapterSpec
