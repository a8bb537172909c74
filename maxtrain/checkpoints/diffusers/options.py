"""The options in one of a pipeline's config files, with diffusers' defaults for those that it leaves out."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from maxtrain.errors import ConfigError, first_few

Options = dict[str, Any]
Keys = dict[str, Any]

CLASS = "_class_name"
# The first release that has every class which we write. diffusers takes older folders as they are.
WRITTEN_FOR = {"_diffusers_version": "0.33.0"}


def with_defaults(given: Options, defaults: Options) -> Options:
    """Just the options of `defaults`. Each must be of its default's kind, or null for that default."""
    options = {
        name: default if given.get(name) is None else given[name] for name, default in defaults.items()
    }
    malformed = [name for name in defaults if not _is_like(options[name], defaults[name])]
    refuse([f"{shown(name, options[name])} is malformed" for name in malformed])
    return options


def other_than(given: Options, only: Mapping[str, tuple[Any, ...]]) -> Iterator[str]:
    """The options that are set to none of the values that we implement."""
    for name, implemented in only.items():
        if given.get(name, implemented[0]) not in implemented:
            yield shown(name, given[name])


def refuse(problems: list[str]) -> None:
    if problems:
        raise ConfigError(first_few(problems, 5))


def shown(name: str, value: Any) -> str:
    return f"{name}={json.dumps(value)}"[:160]


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, list):
        return isinstance(value, list) and all(_is_like(item, default[0]) for item in value)
    if isinstance(default, float):
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is type(default)
