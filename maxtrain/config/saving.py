"""A config as plain data that is safe to store or print."""

import json
from typing import Any

import yaml
from ml_collections import FrozenConfigDict

from maxtrain import registered
from maxtrain.config import values
from maxtrain.config.schema import all_keys
from maxtrain.runtime.secrets import is_harmless
from maxtrain.runtime.text import override
from maxtrain.settings import nested

_NAMING_CODE = ("plugins", "reward_functions_path", "tasks_path")


def to_dict(config: FrozenConfigDict) -> dict[str, Any]:
    """The keys of `base.yml`, in its order, then the registered ones. Possible secrets are left out.

    A nested key has its dotted name, such as `lora.lora_rank`.
    """
    flat = values.flattened(config)
    plain = {}
    for name, key in all_keys().items():
        if name not in flat:  # registered since the config was made
            continue
        if flat[name] != key.default or not _belongs_to_another(config, name):
            plain[name] = flat[name]
    env = {name: value for name, value in config.env.items() if is_harmless(name, value)}
    return plain | {"env": env, "hf_access_token": ""}


def to_yaml(config: FrozenConfigDict) -> str:
    """A config file that gives the same run again."""
    # The values are already shrunk, and shrinking again would undo the command line's overrides.
    plain = to_dict(config) | {"tiny": False}
    lines = []
    for name in _NAMING_CODE:
        if value := plain[name]:
            argument = override(name, json.dumps(value) if isinstance(value, list) else value)
            lines.append(f"# A stored run never imports code. Add this to the command: {argument}")
            plain[name] = all_keys()[name].default
    if hidden := [name for name, value in config.env.items() if not is_harmless(name, value)]:
        lines.append(f"# Left out of env, since they may be secret: {', '.join(hidden)}")
    return "\n".join([*lines, yaml.safe_dump(nested(plain), sort_keys=False, allow_unicode=True)])


def _belongs_to_another(config: FrozenConfigDict, name: str) -> bool:
    """Whether the key came with a family, objective, format or optimizer that this run does not name."""
    owners = registered.owners_of(name)
    return bool(owners) and all(config[chooser] != owner for chooser, owner in owners)
