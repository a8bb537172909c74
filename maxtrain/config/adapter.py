"""The keys under `lora`: what a stored adapter brings, and what the unset ones come to."""

import math
from typing import Any

from maxtrain.checkpoints.adapted import Adapted
from maxtrain.checkpoints.adapter_folder import AdapterFolder
from maxtrain.checkpoints.format import open_checkpoint
from maxtrain.checkpoints.sources import RESTORE, SOURCE_KEYS, WeightSettings, adapter_folder, weight_source
from maxtrain.config import checks
from maxtrain.config.schema import default_values
from maxtrain.errors import CheckpointError, ConfigError
from maxtrain.models.registry import model_spec
from maxtrain.runtime.paths import absolute
from maxtrain.settings import freeze

Values = dict[str, Any]

ENABLE = "lora.enable_lora"
RANK, ALPHA, MODULES = "lora.lora_rank", "lora.lora_alpha", "lora.lora_module_path"
# With `ENABLE`, they say which model an adapter's weights are part of.
ADAPTER_KEYS = (RANK, ALPHA, MODULES, "lora.lora_weight_qtype", "lora.lora_tile_size")
_DEFAULT_RANK = 8  # PEFT's


def implied_by_adapter(on_line: Values, asked: Values) -> Values:
    """What naming an adapter also says, as if it were on the command line."""
    folder = adapter_folder(asked.get(RESTORE, ""))
    implied: Values = {}
    if on_line.get(RESTORE) and ENABLE not in on_line:
        implied[ENABLE] = True  # MaxText's files say false, beside an empty path.
    if folder and folder.path.exists() and not any(asked.get(key) for key in SOURCE_KEYS):
        options = folder.options.values
        if options["base_model_name_or_path"]:
            implied["hf_model"] = options["base_model_name_or_path"]
            implied["hf_revision"] = asked.get("hf_revision") or options["revision"]
    return implied


def brought_by_adapter(asked: Values) -> Values:
    """The rank and modules of another library's folder come later: they depend on the architecture."""
    if asked.get(RESTORE):
        _check_is_adapter(asked[RESTORE])
    source = weight_source(WeightSettings.of(default_values() | asked))
    if not isinstance(source, Adapted) or source.stored is None:
        return {}
    if not isinstance(source.stored, AdapterFolder):
        return adapter_keys_of(source.stored.checkpoint.config)
    brought: Values = {ENABLE: True}
    if source.stored.unties_head and asked.get("hf_model"):
        brought["logits_via_embedding"] = False
    if source.stored.has_tokenizer and not (asked.get("tokenizer_path") or asked.get("tokenizer_type")):
        brought |= {"tokenizer_path": source.stored.name, "tokenizer_type": ""}
    return brought


def _check_is_adapter(name: str) -> None:
    if not absolute(name).exists():
        raise CheckpointError(f"{RESTORE}={name} does not exist. Name the folder of a LoRA run, or PEFT's.")
    if not adapter_folder(name) and not open_checkpoint(name, RESTORE).base:
        raise CheckpointError(
            f"{RESTORE}={name} holds no adapter, but a whole model: use load_parameters_path."
        )


def adapter_keys_of(stored: Values) -> Values:
    """Those of a stored config. Empty if its run had no adapter."""
    return {key: stored[key] for key in (ENABLE, *ADAPTER_KEYS)} if stored.get(ENABLE) else {}


def final_adapter_keys(merged: Values, brought: Values, notices: list[str]) -> Values:
    """The rank, alpha and modules that the run has. A stored adapter's cannot be changed."""
    stored = {key: brought[key] for key in (RANK, ALPHA, MODULES) if key in brought}
    as_written: Values = {}
    if folder := adapter_folder(merged[RESTORE]):
        config = freeze(merged)
        checks.check_layers(config)
        stored = folder.lora_keys(model_spec(config), config.decoder_block)
        as_written = {RANK: folder.options.values["r"], ALPHA: folder.options.values["lora_alpha"]}
        if ignored := folder.options.ignored:
            notices.append(f"These options of {folder.name} have no effect here: {', '.join(ignored)}.")
        if not any(merged[key] for key in SOURCE_KEYS):
            notices.append(
                f"{folder.name} names no base, and neither does hf_model, so the base is fresh weights."
            )
    if not stored:
        rank = merged[RANK] or _DEFAULT_RANK
        return {RANK: rank, ALPHA: merged[ALPHA] or float(rank)} if merged[ENABLE] else {}

    for key in (RANK, ALPHA):
        if merged[key] not in (0, as_written.get(key)) and not math.isclose(merged[key], stored[key]):
            raise ConfigError(
                f"{key}={merged[key]:g}, but the adapter named has {as_written.get(key, stored[key]):g}. "
                "Leave the key out. To train a new adapter on top of that one, first merge it with export_hf."
            )
    if merged[MODULES] not in ("", stored[MODULES]):
        notices.append(f"{MODULES} has no effect: the adapter named brings its own modules.")
    return stored
