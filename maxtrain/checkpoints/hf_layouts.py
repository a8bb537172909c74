"""The two layouts that `hf_model` may have. As in `sources.py`, only reading weights needs JAX."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from absl import logging

from maxtrain.checkpoints.diffusers.config import pipeline_keys
from maxtrain.checkpoints.diffusers.folder import PipelineFolder, is_diffusers
from maxtrain.checkpoints.huggingface.config import open_model, overlooked_in
from maxtrain.checkpoints.huggingface.files import ModelFiles, Tensor, list_tensors
from maxtrain.errors import first_few

if TYPE_CHECKING:
    from jax import Array

    from maxtrain.checkpoints.store import Shapes
    from maxtrain.models.blueprint import Blueprint


def hf_layout(files: ModelFiles) -> Transformers | Diffusers:
    return Diffusers(PipelineFolder(files)) if is_diffusers(files) else Transformers(files)


@dataclass(frozen=True)
class Transformers:
    """A language model, with its tokenizer."""

    files: ModelFiles

    def keys(self) -> dict[str, Any]:
        name = self.files.hf_model
        _, architecture = open_model(self.files)
        if overlooked := overlooked_in(self.files):
            logging.warning(
                "transformers does not apply these options of %s, so neither do we: %s.",
                name,
                first_few(overlooked, 10),
            )
        return {**architecture, "tokenizer_path": name, "add_bos": None, "add_eos": None}

    def tensors(self) -> list[Tensor]:
        return list_tensors(self.files)

    def stream(self, blueprint: Blueprint, wanted: Shapes) -> Iterator[tuple[str, Array]]:
        from maxtrain.checkpoints.huggingface.weights import import_weights

        return import_weights(self.files, blueprint, wanted)


@dataclass(frozen=True)
class Diffusers:
    """A diffusion transformer, alone or in its pipeline."""

    folder: PipelineFolder

    def keys(self) -> dict[str, Any]:
        return pipeline_keys(self.folder)

    def tensors(self) -> list[Tensor]:
        return list(self.folder.tensors(self.folder.transformer).values())

    def stream(self, blueprint: Blueprint, wanted: Shapes) -> Iterator[tuple[str, Array]]:
        from maxtrain.checkpoints.diffusers.weights import import_transformer

        return import_transformer(self.folder, blueprint, wanted)
