"""The diffusion models that have both a preset and a name on the hub, and when a file's model gives way."""

from typing import Any

from maxtrain.checkpoints.format import open_checkpoint
from maxtrain.checkpoints.sources import RESTORE, SOURCE_KEYS
from maxtrain.config import values
from maxtrain.config.presets import read_preset
from maxtrain.config.schema import architecture_keys, default_values
from maxtrain.errors import CheckpointError
from maxtrain.runtime.paths import absolute

Values = dict[str, Any]

HUB_NAMES = {
    "flux-dev": "black-forest-labs/FLUX.1-dev",
    "flux-schnell": "black-forest-labs/FLUX.1-schnell",
    "wan2.1-1.3b": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "wan2.1-14b": "Wan-AI/Wan2.1-T2V-14B-Diffusers",
}
CONFIGS = {
    "flux-dev": "base_flux_dev.yml",
    "flux-schnell": "base_flux_schnell.yml",
    "wan2.1-1.3b": "base_wan_1_3b.yml",
    "wan2.1-14b": "base_wan_14b.yml",
}
_HUB_KEYS = ("hf_model", "hf_revision")


def preset_of(hf_model: str) -> str:
    """The `model_name` of a name on the hub. Empty if it has none, or if a folder here has that name."""
    for preset, name in HUB_NAMES.items():
        if name.lower() == hf_model.lower() and not absolute(hf_model).exists():
            return preset
    return ""


def layered(files: list[Values], on_line: Values) -> tuple[Values, Values]:
    """The keys of the files, base first, as one layer; and those of the command line.

    A diffusion config names a model and a size by default. A later layer replaces each as a whole.
    """
    in_file: Values = {}
    default = ""  # the last diffusion preset that a file names, by either name
    for layer in files:
        in_file = values.merge(_given_way(in_file, layer) if default else in_file, layer)
        named = in_file["model_name"] if in_file.get("model_name") in HUB_NAMES else ""
        default = named or preset_of(in_file.get("hf_model", "")) or default
    if default:
        in_file = _given_way(in_file, on_line)
    elif on_line.get("resolution"):
        in_file = _without(in_file, "height", "width")

    asked = values.merge(in_file, on_line)
    if default and not (asked.get("hf_model") or names_a_run(asked)):
        return {"model_name": default} | in_file, on_line
    preset = preset_of(asked.get("hf_model", ""))
    if preset and names_a_run(asked):
        return _without(in_file, *_HUB_KEYS), _without(on_line, *_HUB_KEYS)
    if preset and asked.get("tiny") and asked.get("model_name", preset) in (preset, "default"):
        return _without(in_file, *_HUB_KEYS), _without(on_line, *_HUB_KEYS) | {"model_name": preset}
    return in_file, on_line


def brought_without_download(asked: Values) -> Values:
    """What published weights would bring, for a command that only describes or compiles them. Else empty."""
    preset = preset_of(asked.get("hf_model", ""))
    if not (preset and any(asked.get(key) for key in ("dry_run", "compile_topology", "tiny"))):
        return {}
    defaults = values.typed(default_values())
    architecture = {name: defaults[name] for name in architecture_keys()}
    return architecture | read_preset(preset) | {"model_name": preset, "encoders_path": asked["hf_model"]}


def _given_way(earlier: Values, later: Values) -> Values:
    if later.get("resolution"):
        earlier = _without(earlier, "height", "width")
    if later.get("hf_model") or names_a_run(later):
        return _without(earlier, "model_name", "hf_revision", *SOURCE_KEYS)
    if later.get("model_name") in HUB_NAMES and preset_of(earlier.get("hf_model", "")):
        return earlier | {"hf_model": HUB_NAMES[later["model_name"]]}
    return earlier


def names_a_run(keys: Values) -> bool:
    """Whether they name a checkpoint of ours. One of an adapter knows where its base is."""
    if keys.get("load_parameters_path") or keys.get("load_full_state_path"):
        return True
    try:
        return bool(keys.get(RESTORE) and open_checkpoint(keys[RESTORE], RESTORE))
    except CheckpointError:
        return False


def _without(keys: Values, *names: str) -> Values:
    return {name: value for name, value in keys.items() if name not in names}
