"""`register`, which makes a user's own family, objective, format, optimizer or key known to every command."""

import dataclasses
import inspect
import re
from typing import Any, TypeVar

from ml_collections import FrozenConfigDict

from maxtrain import registered
from maxtrain.api import Family, Format, Key, Objective, Optimizer
from maxtrain.config import maxtext, values
from maxtrain.config.schema import all_keys, bundled_keys, key_groups
from maxtrain.errors import ConfigError

Thing = TypeVar("Thing")


def register(thing: Thing, *more: Any) -> Thing:
    """Takes `Family`, `Optimizer` and `Key` values, and subclasses of `Objective` and `Format`.

    Configs made from then on can name them. A name that was registered before is replaced, and one of
    maxtrain's own is refused. It returns its first argument, so it also decorates a class.
    """
    things: list[Any] = [thing, *more]
    for each in things:
        if isinstance(each, Key):
            _check_key(each, owner=None)
            registered.KEYS[each.name] = each
        else:
            chooser = _chooser_of(each)
            _check_row(chooser, each)
            registered.ROWS[chooser][each.name] = each
        all_keys.cache_clear()
    return thing


def _chooser_of(row: Any) -> str:
    """The key whose values it joins."""
    if isinstance(row, Family):
        return "decoder_block"
    if isinstance(row, Optimizer):
        return "opt_type"
    if inspect.isclass(row) and issubclass(row, Objective | Format):
        if inspect.isabstract(row):
            raise ConfigError(f"{row.__name__} must define {' and '.join(sorted(row.__abstractmethods__))}.")
        return "objective" if issubclass(row, Objective) else "data_format"
    raise ConfigError(
        "register takes a Family, an Optimizer, a Key, or a subclass of Objective or Format, "
        f"not {row!r:.80}."
    )


def _check_row(chooser: str, row: Any) -> None:
    name = getattr(row, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ConfigError(f"To register a value of {chooser}, give it a one-word name, not {name!r}.")
    if name.lower() in bundled_keys()[chooser].choices:
        raise ConfigError(f"{chooser}={name} is maxtrain's own. Give yours another name.")
    if not isinstance(row.keys, tuple | list) or not all(isinstance(key, Key) for key in row.keys):
        raise ConfigError(f"The keys of {chooser}={name} must be a tuple of maxtrain.api.Key.")
    for key in row.keys:
        _check_key(key, owner=(chooser, name))


def _check_key(key: Key, owner: tuple[str, str] | None) -> None:
    if not key.name.isidentifier() or key.name.startswith("_") or hasattr(FrozenConfigDict, key.name):
        raise ConfigError(f"{key.name!r} cannot be the name of a key.")
    ours = {"base_config", "student_overrides", *bundled_keys(), *key_groups()}
    ours |= {*maxtext.NO_EFFECT, *maxtext.NEUTRAL_ONLY, *maxtext.ALIASES}
    if key.name in ours:
        raise ConfigError(f"The key {key.name} is maxtrain's own. Give yours another name.")
    if not isinstance(key.default, bool | int | float | str | list):
        raise ConfigError(f"The default of {key.name} must be a boolean, a number, text or a list.")
    values.convert(key, key.default)

    owners: list[tuple[str, str] | None] = [*registered.owners_of(key.name)]
    if key.name in registered.KEYS:
        owners.append(None)
    if any(other != owner for other in owners):
        earlier = all_keys()[key.name]
        if dataclasses.replace(key, section=earlier.section) != earlier:
            raise ConfigError(f"The key {key.name} is already registered, with another default or meaning.")
