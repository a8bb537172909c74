"""The keys: each one's default, help and allowed values, from `base.yml` or from a plugin."""

import dataclasses
import functools
import re
from typing import Any

import yaml

from maxtrain import registered
from maxtrain.api import Config, Key
from maxtrain.config import files
from maxtrain.models.registry import bundled_family_names

# name: default  # [allowed values] Help.
_LINE = re.compile(r"(?P<name>[\w.]+):.*?  # (?:\[(?P<allowed>.*?)\] )?(?P<help>.*)")
_BOUNDS = {">=": "at_least", ">": "above", "<=": "at_most", "<": "below", "or": "also"}
_INTEGER_LIMIT = 2**32  # JAX takes seeds and counts in 32 bits


def preset_names() -> list[str]:
    return sorted(path.stem for path in (files.BUNDLED / "models").glob("*.yml"))


@functools.cache
def bundled_keys() -> dict[str, Key]:
    text = files.BASE.read_text(encoding="utf-8")
    defaults = yaml.safe_load(text)
    keys = {}
    section = ""
    for line in text.splitlines():
        if line.startswith("## "):
            section = line.removeprefix("## ")
        elif match := _LINE.fullmatch(line):
            name = match["name"]
            keys[name] = Key(
                name, defaults[name], match["help"], section=section, **_allowed(match["allowed"])
            )
    keys["model_name"] = _with_choices(keys["model_name"], "default", *preset_names())
    keys["decoder_block"] = _with_choices(keys["decoder_block"], *bundled_family_names())
    return keys


@functools.cache  # `register` clears it
def all_keys() -> dict[str, Key]:
    keys = dict(bundled_keys())
    for key in registered.KEYS.values():
        keys[key.name] = dataclasses.replace(key, section="Plugins")
    for chooser, rows in registered.ROWS.items():
        keys[chooser] = _with_choices(keys[chooser], *rows)
        for row in rows.values():
            section = f"Architecture: {row.name}" if chooser == "decoder_block" else f"{chooser}={row.name}"
            keys |= {key.name: dataclasses.replace(key, section=section) for key in row.keys}
    return keys


def key_groups() -> set[str]:
    """The names before a dot, such as `lora`. In YAML and in a config, a group's keys are nested under it."""
    return {name.partition(".")[0] for name in bundled_keys() if "." in name}


def default_values() -> dict[str, Any]:
    return {key.name: key.default for key in all_keys().values()}


def changed_keys(config: Config) -> list[str]:
    """Those whose values are not their defaults."""

    def is_changed(key: Key) -> bool:
        value = config.get(key.name, key.default)
        if isinstance(key.default, dict):
            return bool(value)
        return (list(value) if isinstance(value, tuple) else value) != key.default

    return [key.name for key in all_keys().values() if key.name != "env" and is_changed(key)]


def architecture_keys() -> list[str]:
    """The keys that weights depend on, and that a checkpoint or a Hugging Face model supplies."""
    sources = ("model_name", "hf_model", "hf_revision")
    return [
        key.name
        for key in all_keys().values()
        if key.section.startswith("Architecture") and key.name not in sources
    ]


def out_of_range(key: Key, number: float) -> str | None:
    """What the number must be, if it is not."""
    if number == key.also:
        return None
    for limit, is_met in _limits(key, number).items():
        if not is_met:
            return limit + _exception(key)
    if isinstance(key.default, int) and number >= _INTEGER_LIMIT:
        return f"below {_INTEGER_LIMIT}"
    return None


def describe_range(key: Key) -> str:
    """Such as "positive and at most 1, or -1". Empty if the key states none."""
    return " and ".join(_limits(key, 0)) + _exception(key)


def _limits(key: Key, number: float) -> dict[str, bool]:
    """Each bound in words, and whether the number meets it."""
    limits = {}
    if key.at_least is not None:
        limits[f"{key.at_least:g} or more"] = number >= key.at_least
    if key.above is not None:
        limits[f"above {key.above:g}" if key.above else "positive"] = number > key.above
    if key.at_most is not None:
        limits[f"at most {key.at_most:,.15g}"] = number <= key.at_most
    if key.below is not None:
        limits[f"below {key.below:g}"] = number < key.below
    return limits


def _exception(key: Key) -> str:
    return "" if key.also is None else f", or {key.also:g}"


def _allowed(text: str | None) -> dict[str, Any]:
    """A key's fields for `> 0, <= 1, or -1`, or for `"" | fp8 | int8`."""
    if text is None:
        return {}
    if text.startswith((">", "<")):
        return {_BOUNDS[sign]: float(number) for sign, number in map(str.split, text.split(", "))}
    return {"choices": tuple(choice.strip('"') for choice in text.split(" | "))}


def _with_choices(key: Key, *more: str) -> Key:
    return dataclasses.replace(key, choices=(*key.choices, *more))
