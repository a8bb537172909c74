"""A diffusers pipeline, in a folder or on the hub: a subfolder for each of its parts."""

import functools
import posixpath
from dataclasses import dataclass
from typing import Any

from etils import epath

from maxtrain.checkpoints.huggingface.files import (
    CONFIG,
    DIFFUSERS_WEIGHTS,
    LARGEST_CONFIG,
    MODEL_INDEX,
    SINGLE,
    ModelFiles,
    Tensor,
    list_tensors,
    read_json,
)
from maxtrain.errors import CheckpointError

TRANSFORMER = "transformer"


def is_diffusers(files: ModelFiles) -> bool:
    """Whether diffusers saved it, and not transformers: a pipeline, or one of its parts alone."""
    file = files.fetch(CONFIG)
    options = read_json(file, LARGEST_CONFIG) if file else {}
    if "model_type" in options:
        return "_diffusers_version" in options
    return "_class_name" in options or files.fetch(MODEL_INDEX) is not None


@dataclass(frozen=True)
class PipelineFolder:
    files: ModelFiles

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        """What model_index.json says. Empty for a transformer alone."""
        file = self.files.fetch(MODEL_INDEX)
        return read_json(file, LARGEST_CONFIG) if file else {}

    @property
    def transformer(self) -> str:
        """The part that holds it. That of a transformer alone is the folder itself."""
        return TRANSFORMER if self.index else ""

    def lists(self, part: str) -> bool:
        return self.index.get(part) not in (None, [None, None])

    def has(self, part: str, name: str = CONFIG) -> bool:
        return self.lists(part) and self.fetch(part, name) is not None

    def path(self, part: str, name: str) -> str:
        return posixpath.join(part, name)

    def fetch(self, part: str, name: str) -> epath.Path | None:
        return self.files.fetch(self.path(part, name))

    def config(self, part: str, name: str = CONFIG) -> dict[str, Any]:
        """The options of a part, such as "transformer" or "vae"."""
        file = self.fetch(part, name)
        if not file:
            raise CheckpointError(f"{self.files.hf_model} has no {self.path(part, name)}.")
        return read_json(file, LARGEST_CONFIG)

    def weights_file(self, part: str) -> str:
        """Unless they are in shards. transformers saved the text encoders, and diffusers the rest."""
        return self.path(part, SINGLE if part.startswith("text_encoder") else DIFFUSERS_WEIGHTS)

    def tensors(self, part: str) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in list_tensors(self.files, self.weights_file(part))}
