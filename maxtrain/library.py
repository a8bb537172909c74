"""The model, for users' own programs. Each function sets the process up before it imports JAX."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from maxtrain import cli
from maxtrain.api import Config

if TYPE_CHECKING:
    from flax import linen, nnx

    from maxtrain.api import Weights


def load_model(config: Config) -> Any:
    """An `nnx.Module` on the config's mesh, with the weights that the config names, or fresh ones."""
    cli.start(config)
    from maxtrain import model_files

    return model_files.load(config)


def linen_model(config: Config) -> linen.Module:
    """The same model through Flax's bridge. `init` gives fresh weights, as plain nested arrays."""
    cli.start(config)
    from maxtrain import model_files

    return model_files.as_linen(config)


def save_model(model: nnx.Module | Weights, config: Config, folder: str | os.PathLike[str]) -> None:
    """Writes the model's weights, its config and its tokenizer, for `load_parameters_path` to take.

    `model` is what `load_model(config)` gave, or a callback's `state.weights`. All processes call this.
    Of a model with an adapter it writes only what differs from the base, and where that base is.
    """
    cli.start(config)
    from maxtrain import model_files

    model_files.save(model, config, folder)
