"""An encoding that is a run of its own: describe it, fill the caches, and say what they hold."""

from typing import Any

from maxtrain.api import Config
from maxtrain.data.latents.dataset import Census, Skipped, count_skipped, describe_skipped
from maxtrain.data.latents.sizes import Geometry
from maxtrain.diffusion.datasets import NamedLatents
from maxtrain.diffusion.encoders.choice import describe_encoders
from maxtrain.errors import DataError
from maxtrain.models.summary import format_summary
from maxtrain.runtime import process


def run_encoding(config: Config) -> dict[str, Any]:
    geometry = Geometry.of(config)
    sizes = f"buckets within {geometry.pixels}" if config.size_buckets else str(geometry.pixels)
    process.say(format_summary({"encoders": describe_encoders(config), "sizes": sizes}))
    training = NamedLatents(config, evaluation=False)
    if not training.originals:
        raise DataError(f"{training.describe()} is encoded already. Train on it as it is.")
    results = _encode(config, training, "data")
    if config.eval_dataset_path or config.hf_eval_files:
        evaluation = NamedLatents(config, evaluation=True)
        if evaluation.originals:
            results["evaluation"] = _encode(config, evaluation, "evaluation")
    return results


def _encode(config: Config, data: NamedLatents, label: str) -> dict[str, Any]:
    process.say(format_summary({label: data.describe()}))
    if config.dry_run:
        return _count(data)
    dataset = data.encode()
    census = Census(dataset, Geometry.of(config))
    process.say(f"{census.describe()}\nThe cache is {dataset.cache.folder}")
    return census.results() | {"cache": str(dataset.cache.folder)}


def _count(data: NamedLatents) -> dict[str, Any]:
    """No picture is opened, so one that is unreadable or too short still counts."""
    assert data.originals
    examples, skipped = 0, []
    for original in data.originals():
        if isinstance(original, Skipped):
            skipped.append(original)
        else:
            examples += len(original.captions)
    process.say(f"Examples with a caption: {examples:,}. {describe_skipped(skipped)}".strip())
    return {"examples": examples} | count_skipped(skipped)
