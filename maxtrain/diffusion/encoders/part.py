"""One subfolder of the pipeline that `encoders_path` names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from maxtrain.checkpoints.diffusers.folder import PipelineFolder
from maxtrain.checkpoints.huggingface.files import CONFIG, Tensor, read_json
from maxtrain.diffusion.encoders.architecture import Architecture
from maxtrain.errors import CheckpointError, ConfigError, first_few

A = TypeVar("A", bound=Architecture)

_FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Part:
    folder: PipelineFolder
    name: str

    def __str__(self) -> str:
        return f"{self.folder.files.hf_model.rstrip('/')}/{self.name}"

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if it has no such file."""
        file = self.folder.fetch(self.name, name)
        return read_json(file) if file else {}

    def read_files(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those of them that it has."""
        paths = {name: self.folder.fetch(self.name, name) for name in names}
        return {name: path.read_bytes() for name, path in paths.items() if path}

    def model(self, option: str, kinds: Mapping[str, type[A]]) -> "StoredModel[A]":
        """`option` is the one in its config.json that says which kind it is."""
        options = self.folder.config(self.name)
        kind = str(options.get(option))
        if kind not in kinds:
            raise CheckpointError(
                f"{self}/{CONFIG} has {option}={kind}, where this model needs {' or '.join(kinds)}. "
                "Set encoders_path to a pipeline of the model's own family."
            )
        return StoredModel(self, kinds[kind].read(options, f"{self}/{CONFIG}"))


@dataclass(frozen=True)
class StoredModel(Generic[A]):
    part: Part
    architecture: A

    def require(self, key: str, value: int, own: int) -> None:
        """Refuses a key that differs from this model's own size."""
        if value != own:
            raise ConfigError(
                f"{key}={value} does not suit {self.part}, which needs {key}={own}. "
                "Set that, or name other encoders in encoders_path."
            )

    def tensors(self) -> dict[str, Tensor]:
        """Exactly those that the architecture needs, by its names for them. Only the headers are read."""
        found: dict[str, Tensor] = {}
        for stored, tensor in self.part.folder.tensors(self.part.name).items():
            name = self.architecture.usual_name(stored)
            # A tied tensor may be stored under two names.
            if name == stored or (name and name not in found):
                found[name] = tensor

        shapes = self.architecture.shapes()
        problems = [f"{name} is missing" for name in shapes if name not in found]
        for name, tensor in found.items():
            if name not in shapes:
                problems.append(f"{tensor.name} is not expected")
            elif tensor.dtype not in _FLOATS:
                problems.append(f"{tensor.name} is of type {tensor.dtype}, and not {' or '.join(_FLOATS)}")
            elif tensor.shape != shapes[name]:
                problems.append(f"{tensor.name} has shape {list(tensor.shape)}, and not {list(shapes[name])}")
        if problems:
            raise CheckpointError(
                f"The weights in {self.part} do not fit its {CONFIG}: {first_few(problems, 5)}."
            )
        return found
