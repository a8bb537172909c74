"""How the keys reach the code that uses them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from ml_collections import FrozenConfigDict


@dataclasses.dataclass(frozen=True)
class Settings:
    """A subclass lists the keys that one part of the library depends on, as typed fields of the same names.

    Code below `config/` takes these and not the config, so its signature says what can change its result.
    A field whose type is itself a `Settings`, such as `Rules`, is made from the same config.
    """

    group: ClassVar[str] = ""  # such as "lora", if its keys are nested

    @classmethod
    def of(cls, config: FrozenConfigDict | dict[str, Any]) -> Self:
        values = {}
        for field in dataclasses.fields(cls):
            if isinstance(field.type, type) and issubclass(field.type, Settings):
                values[field.name] = field.type.of(config)
            elif cls.group:
                values[field.name] = config[f"{cls.group}.{field.name}"]
            else:
                values[field.name] = config[field.name]
        return cls(**values)


def freeze(flat: Mapping[str, Any]) -> FrozenConfigDict:
    """A config in which `config.lora.lora_rank` and `config["lora.lora_rank"]` are one value."""
    return FrozenConfigDict(nested(flat))


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Puts each dotted key under its group, as YAML does."""
    groups: dict[str, Any] = {}
    for name, value in flat.items():
        group, dot, entry = name.partition(".")
        if isinstance(value, tuple):  # ml_collections fails on a config that holds both () and [].
            value = list(value)
        elif isinstance(value, dict):
            value = nested(value)
        if dot:
            groups.setdefault(group, {})[entry] = value
        else:
            groups[name] = value
    return groups
