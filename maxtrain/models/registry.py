"""Finds the families: every file in `families/` is one, named by its `decoder_block`. Users register more."""

import importlib
import pkgutil

from maxtrain import registered
from maxtrain.api import Config, Family, Spec
from maxtrain.errors import ConfigError
from maxtrain.models import families
from maxtrain.models.diffusion.specs import FLOW_MATCHING


def bundled_family_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(families.__path__))


def family_names() -> list[str]:
    return [*bundled_family_names(), *registered.ROWS["decoder_block"]]


def family(name: str) -> Family:
    """A file defines `spec`, and `HF`, `tiny` and `OBJECTIVE` if it has them. Its keys are in base.yml."""
    if name in registered.ROWS["decoder_block"]:
        return registered.ROWS["decoder_block"][name]
    module = importlib.import_module(f"{families.__name__}.{name}")
    return Family(
        name,
        module.spec,
        tiny=getattr(module, "tiny", None),
        hf=getattr(module, "HF", None),
        objective=getattr(module, "OBJECTIVE", Family.objective),
    )


def is_diffusion(decoder_block: str) -> bool:
    return family(decoder_block).objective == FLOW_MATCHING


def model_spec(config: Config) -> Spec:
    spec = family(config.decoder_block).spec(config)
    if not isinstance(spec, Spec):
        raise ConfigError(
            f"The spec function of decoder_block={config.decoder_block} must return a maxtrain.api.Spec, "
            f"not {type(spec).__name__}."
        )
    return spec
