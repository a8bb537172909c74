"""What a release offers to programs and command lines, as plain data.

At a release, `python -m tests.released.surface COMMIT` records it in COMMIT.json, which is never rewritten.
"""

import importlib.util
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import maxtrain
from maxtrain import pyconfig
from maxtrain.__main__ import COMMANDS
from maxtrain.config import maxtext, values
from maxtrain.config.files import BUNDLED
from maxtrain.config.schema import all_keys
from maxtrain.errors import ConfigError

# Public without an `__all__`: the errors, and what docs/adding-a-family.md teaches.
TAUGHT = {
    "maxtrain.errors": "MaxtrainError ConfigError DataError CheckpointError Diverged Interrupted",
    "maxtrain.layers.specs": "AttentionSpec BlockSpec LatentSpec MlpSpec ModelSpec MoeSpec NormSpec RopeSpec "
    "RouterSpec",
    "maxtrain.models.hf_form": "HfForm",
    "maxtrain.models.standard": "decoder",
}
NUMBERS = (-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2**32)


def arguments(function):
    """Each as [name, kind, default]. The default is null if there is none, and else its `repr`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a class whose constructor is built in
        return []
    return [[p.name, p.kind.name, None if p.default is p.empty else shown(p.default)] for p in parameters]


def shown(default):
    return "a function" if inspect.isfunction(default) else repr(default)


def describe(thing):
    if inspect.isfunction(thing):
        return {"arguments": arguments(thing)}
    if not inspect.isclass(thing) or not thing.__module__.startswith("maxtrain"):
        return {}
    methods = {
        name: arguments(member)
        for name, member in inspect.getmembers(thing, inspect.isfunction)
        if not name.startswith("_") or name in ("__call__", "__iter__", "__next__")
    }
    errors = [base.__name__ for base in thing.__mro__ if issubclass(base, Exception)]
    return {"arguments": arguments(thing), "methods": methods, "caught_as": errors}


def public_names():
    names = {module: taught.split() for module, taught in TAUGHT.items()}
    for name in [
        "maxtrain",
        *(found.name for found in pkgutil.walk_packages(maxtrain.__path__, "maxtrain.")),
    ]:
        # A module without public names is not imported, since it may need an extra.
        if "__all__" in importlib.util.find_spec(name).loader.get_source(name):
            names.setdefault(name, []).extend(importlib.import_module(name).__all__)
    return {
        f"{module}:{name}": describe(getattr(importlib.import_module(module), name))
        for module in sorted(names)
        for name in names[module]
    }


def accepts(key, value):
    try:
        values.typed({key: value})
    except ConfigError:
        return False
    return True


def keys():
    defaults = pyconfig.initialize(["surface", "base.yml"]).to_dict()
    found = {}
    for name, default in defaults.items():
        found[name] = {"default": default}
        if name in all_keys() and all_keys()[name].choices:
            found[name]["takes"] = all_keys()[name].choices
        elif type(default) in (int, float):
            found[name]["takes"] = [number for number in NUMBERS if accepts(name, number)]
            found[name]["refuses"] = [number for number in NUMBERS if not accepts(name, number)]
    return found


def flags(command):
    module = importlib.import_module(f"maxtrain.{command}")
    usage = module._parser().format_usage() if hasattr(module, "_parser") else ""
    return re.findall(r"--\w+", usage)


def changed_by(*words):
    """Under the first rules, which stored runs keep. tests/huggingface/test_presets.py pins the latest."""
    first = ["surface", "rules_version=1"]
    base = pyconfig.to_dict(pyconfig.resolve(first)[0])
    config = pyconfig.to_dict(pyconfig.resolve([*first, *words])[0])
    return {name: value for name, value in config.items() if value != base[name]}


def surface():
    presets = sorted(path.stem for path in BUNDLED.glob("models/*.yml"))
    files = [*BUNDLED.glob("recipes/*/*.yml"), *BUNDLED.glob("workloads/*.yml")]
    found = {
        "commands": {command: flags(command) for command in COMMANDS},
        "names": public_names(),
        "keys": keys(),
        "aliases": maxtext.ALIASES,
        "presets": {name: changed_by(f"model_name={name}") for name in presets},
        "tiny": {name: changed_by(f"model_name={name}", "tiny=true") for name in ["default", *presets]},
        "configs": dict.fromkeys(sorted(str(file.relative_to(BUNDLED)) for file in files), True),
    }
    return json.loads(json.dumps(found))


if __name__ == "__main__":
    parts = []
    for part, entries in surface().items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        parts.append(f' "{part}": {{\n{lines}\n }}')
    Path(__file__).with_name(f"{sys.argv[1]}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")
