"""What we need of an adapter that another library saved. Only its reader needs JAX."""

from __future__ import annotations

import abc
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from etils import epath

from maxtrain.api import Spec
from maxtrain.checkpoints.peft.options import PeftOptions
from maxtrain.errors import CheckpointError, first_few
from maxtrain.runtime.paths import absolute

if TYPE_CHECKING:
    from maxtrain.api import Weights
    from maxtrain.checkpoints.store import Shapes
    from maxtrain.models.blueprint import Blueprint


class AdapterReader(Protocol):
    names: set[str]  # the weights that it holds

    def read(self, wanted: Shapes) -> Weights: ...


@dataclass(frozen=True)
class AdapterFolder(abc.ABC):
    name: str

    @property
    def path(self) -> epath.Path:
        return absolute(self.name)

    @property
    @abc.abstractmethod
    def options(self) -> PeftOptions: ...

    @property
    def has_tokenizer(self) -> bool:
        return False

    @property
    def unties_head(self) -> bool:
        return False

    @abc.abstractmethod
    def lora_keys(self, spec: Spec, decoder_block: str) -> dict[str, Any]:
        """The adapter of ours that holds this one. It has the largest of the folder's ranks."""

    @abc.abstractmethod
    def reader(self, blueprint: Blueprint, read_base: Callable[[Shapes], Weights]) -> AdapterReader:
        """Checks the whole folder against the model."""

    def misfit(self, problems: list[str]) -> CheckpointError:
        return CheckpointError(
            f"The adapter in {self.name} does not fit the model: {first_few(problems, 4)}."
        )


def keys_for(rank: int, scale: float, modules: Collection[str]) -> dict[str, Any]:
    """`modules` have our names, without layer numbers."""
    return {
        "lora.lora_rank": rank,
        "lora.lora_alpha": scale * rank,
        "lora.lora_module_path": f"^({'|'.join(map(re.escape, sorted(modules)))})$",
    }
