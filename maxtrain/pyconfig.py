"""Finds, merges, checks and freezes a run's config, without importing JAX.

From lowest to highest: `base.yml`, the `model_name` preset, what named weights bring, the
user's file, `tiny=true`, the command line, keywords.
"""

import os
from collections.abc import Sequence
from typing import Any

from absl import logging
from ml_collections import FrozenConfigDict

from maxtrain.config import files, plugins, published, teacher, translating, values
from maxtrain.config.merging import merged_config
from maxtrain.config.saving import to_dict
from maxtrain.config.schema import all_keys
from maxtrain.errors import ConfigError

__all__ = ["initialize", "to_dict"]

Values = dict[str, Any]


def initialize(argv: Sequence[str | os.PathLike[str]], **keywords: Any) -> FrozenConfigDict:
    """The config for `argv`, which is `[program, CONFIG, "key=value", ...]`. Raises `ConfigError`."""
    config, notices = resolve(argv, **keywords)
    for notice in notices:
        logging.warning("%s", notice)
    return config


def resolve(argv: Sequence[str | os.PathLike[str]], **keywords: Any) -> tuple[FrozenConfigDict, list[str]]:
    """As `initialize`, but returns the notices for the user instead of logging them."""
    notices: list[str] = []
    name, overrides = _split_arguments([os.fspath(argument) for argument in argv[1:]])
    chain = files.read_chain(files.locate(name, notices), notices)
    loaded = plugins.load_named(chain, [*overrides, keywords], notices)  # first, since they may add keys
    in_file, on_line = published.layered(*translating.typed_layers(chain, [*overrides, keywords], notices))
    on_line["plugins"] = loaded
    lent = teacher.lent_to_student(values.merge(in_file, on_line))
    config, about_keys = merged_config(in_file, on_line, name, lent)
    return config, [*notices, *about_keys]


def _split_arguments(arguments: list[str]) -> tuple[str, list[Values]]:
    name = "base.yml"
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):
        name, *arguments = arguments
    overrides = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            # A stray word may be a token that lost its key to a space.
            shown = argument if argument in all_keys() or len(argument) <= 20 else argument[:4] + "..."
            raise ConfigError(f"Expected key=value, with no spaces around the =, but got {shown!r}.")
        overrides.append({key.removeprefix("--"): value})
    return name, overrides
