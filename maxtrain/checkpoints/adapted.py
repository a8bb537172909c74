"""The weight source of a model with an adapter: a base from one place, and the adapter from another.

As in `sources.py`, only reading needs JAX.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from maxtrain.checkpoints.adapter_folder import AdapterFolder
from maxtrain.errors import CheckpointError, MaxtrainError
from maxtrain.models.adapter_spec import AdapterSpec

if TYPE_CHECKING:
    from maxtrain.api import Weights
    from maxtrain.checkpoints.adapted_reading import AdaptedReader
    from maxtrain.checkpoints.sources import Saved, WholeModel
    from maxtrain.checkpoints.store import Shapes
    from maxtrain.models.blueprint import Blueprint

_NAME_IT_AGAIN = (
    "If it has moved, name it with hf_model or load_parameters_path, and the adapter with "
    "lora.lora_restore_path; a resumed run needs only the first."
)


@dataclass(frozen=True)
class Adapted:
    """A model that has no adapter is given the merged weights."""

    places: tuple[WholeModel, ...]  # where to look for the base, in order
    stored: Saved | AdapterFolder | None  # None for a fresh adapter
    adapter: AdapterSpec
    seed: int  # of a fresh adapter

    @property
    def is_stored(self) -> bool:
        return self.stored is not None or self.places[0].is_stored

    @functools.cached_property
    def base(self) -> WholeModel:
        """An adapter of ours knows its base's fingerprint, and takes no other. All processes ask for this."""
        if self.stored is None or isinstance(self.stored, AdapterFolder):
            return self.places[0]
        record = self.stored.checkpoint.base
        assert record
        problems = []
        for place in self.places:
            try:
                fingerprint = place.fingerprint()
            except MaxtrainError as error:
                problems.append(f"cannot be read: {error}{_pruning_hint(record)}")
                continue
            if fingerprint == record["fingerprint"]:
                return place
            problems.append(
                f"has changed. It was trained on {record['fingerprint']}, "
                f"and the weights {place.describe()} are {fingerprint}."
            )
        raise CheckpointError(
            f"The base of the adapter in {self.stored.checkpoint.path} {problems[0]}\n{_NAME_IT_AGAIN}"
        )

    def describe(self) -> str:
        if self.stored is None:
            return f"{self.places[0].describe()}, with a fresh adapter"
        merged = "" if self.adapter.lora.enable_lora else " merged in"
        is_averaged = not isinstance(self.stored, AdapterFolder) and self.stored.is_averaged
        adapter = "the averaged adapter" if is_averaged else "the adapter"
        return f"{self.places[0].describe()}, with {adapter} of {self.stored.name}{merged}"

    def record_of_base(self) -> dict[str, Any]:
        """What a checkpoint holds in the base's place."""
        return {"keys": self.base.pinned(), "fingerprint": self.base.fingerprint()}

    def read(self, blueprint: Blueprint, wanted: Shapes | None = None) -> Weights:
        wanted = blueprint.shapes if wanted is None else wanted
        reader = self.reader(blueprint)
        return reader.read(wanted) if blueprint.adapter else reader.read_merged(wanted)

    def reader(self, blueprint: Blueprint) -> AdaptedReader:
        from maxtrain.checkpoints.adapted_reading import AdaptedReader

        return AdaptedReader(self, blueprint)


def _pruning_hint(record: dict[str, Any]) -> str:
    if not record["keys"]["load_parameters_path"].rpartition("/")[2].isdigit():
        return ""
    return " It was a step of another run, which max_num_checkpoints_to_keep may have deleted."
