"""What a run's checkpoints say of where its weights came from, and so which weights they leave out."""

import contextlib
from typing import Any

from maxtrain.api import Config
from maxtrain.checkpoints.adapted import Adapted
from maxtrain.checkpoints.format import Checkpoint
from maxtrain.checkpoints.sources import (
    RESTORE,
    SOURCE_KEYS,
    Saved,
    WeightSettings,
    WeightSource,
    pinned_keys,
    recorded_places,
    weight_source,
)
from maxtrain.errors import MaxtrainError
from maxtrain.runtime import process
from maxtrain.training.step import TrainStep

_NAMING_KEYS = (*SOURCE_KEYS, "hf_revision", RESTORE)


def source_to_resume(config: Config, checkpoint: Checkpoint) -> WeightSource:
    """A run's own checkpoint. An adapter's base is where it was, unless the keys now name another place."""
    settings = WeightSettings.of(config)
    saved = Saved(str(checkpoint.path), "run_name")
    if not checkpoint.base:
        return saved
    is_seed_kept = checkpoint.config["init_weights_seed"] == config.init_weights_seed
    if _names_the_same(config, checkpoint) and is_seed_kept:
        places = recorded_places(checkpoint, settings)
        with contextlib.suppress(MaxtrainError):  # The adapter that the run began with may be gone.
            places += _places_named(settings)
    else:
        places = _places_named(settings)
    return Adapted(places, saved, settings.adapter, settings.init_weights_seed)


def origin_of(config: Config, checkpoint: Checkpoint | None, is_own: bool) -> dict[str, Any]:
    """`Checkpoint.origin`. A run that takes over another's state and objective also takes over its origin."""
    settings = WeightSettings.of(config)
    if checkpoint and is_own:
        is_named = any(config[key] for key in _NAMING_KEYS)
        if _names_the_same(config, checkpoint) or not is_named or config.load_full_state_path:
            return checkpoint.origin
    elif checkpoint and checkpoint.origin and checkpoint.config["objective"] == config.objective:
        return checkpoint.origin
    return pinned_keys(settings)


def left_to_the_base(source: WeightSource, step: TrainStep) -> set[str]:
    """The weights that no checkpoint needs, because the base gives them again."""
    if not (isinstance(source, Adapted) and step.blueprint.adapter):
        return set()
    return step.state_shapes.frozen.keys() - source.reader(step.blueprint).own_names


def warn_if_prunable(base: WeightSource) -> None:
    if not isinstance(base, Saved) or base.checkpoint.data_position is None:
        return
    if keep := base.checkpoint.config["max_num_checkpoints_to_keep"]:
        process.warn(
            f"The adapter is saved without its base, {base.checkpoint.path}. That run keeps only its newest "
            f"{keep} checkpoints, so if it goes on, copy this one first."
        )


def _names_the_same(config: Config, checkpoint: Checkpoint) -> bool:
    return all(checkpoint.config.get(key, "") == config[key] for key in _NAMING_KEYS)


def _places_named(settings: WeightSettings) -> tuple[Any, ...]:
    source = weight_source(settings)
    assert isinstance(source, Adapted), "a run cannot turn LoRA off as it resumes"
    return source.places
