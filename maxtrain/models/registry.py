"""Finds the families: every file in `families/` is one, named by its `decoder_block`."""

import importlib
import pkgutil
from types import ModuleType

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import ModelSpec
from maxtrain.models import families


def family_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(families.__path__))


def family(name: str) -> ModuleType:
    return importlib.import_module(f"{families.__name__}.{name}")


def model_spec(config: FrozenConfigDict) -> ModelSpec:
    return family(config.decoder_block).spec(config)
