"""A diffusers pipeline, in a folder or on the hub: a subfolder for each of its parts."""

from dataclasses import dataclass
from typing import Any

from maxtrain.checkpoints.huggingface.files import (
    CONFIG,
    LARGEST_CONFIG,
    SINGLE,
    ModelFiles,
    Tensor,
    list_tensors,
    read_json,
)
from maxtrain.errors import CheckpointError

MODEL_INDEX = "model_index.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"


@dataclass(frozen=True)
class PipelineFolder:
    files: ModelFiles

    def config(self, part: str, name: str = CONFIG) -> dict[str, Any]:
        """The options of a part, such as "transformer" or "vae"."""
        file = self.files.fetch(f"{part}/{name}")
        if not file:
            raise CheckpointError(f"{self.files.hf_model} has no {part}/{name}.")
        return read_json(file, LARGEST_CONFIG)

    def tensors(self, part: str) -> dict[str, Tensor]:
        """transformers saved the text encoders, and diffusers the rest."""
        single = SINGLE if part.startswith("text_encoder") else DIFFUSERS_WEIGHTS
        return {tensor.name: tensor for tensor in list_tensors(self.files, f"{part}/{single}")}
