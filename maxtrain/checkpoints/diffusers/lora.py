"""diffusers' LoRA file: its options and the list of its tensors. Opening one needs no JAX."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from etils import epath

from maxtrain.api import Spec
from maxtrain.checkpoints.adapter_folder import AdapterFolder, AdapterReader, keys_for
from maxtrain.checkpoints.huggingface.files import Tensor, read_header, read_metadata
from maxtrain.checkpoints.peft.names import LORA_A, LORA_B
from maxtrain.checkpoints.peft.options import PeftOptions, parse_options
from maxtrain.errors import CheckpointError
from maxtrain.models.diffusion.diffusers_names import BY_FAMILY, our_name
from maxtrain.runtime.paths import absolute

if TYPE_CHECKING:
    from maxtrain.api import Weights
    from maxtrain.checkpoints.store import Shapes
    from maxtrain.models.blueprint import Blueprint

LORA_FILE = "pytorch_lora_weights.safetensors"
METADATA = "lora_adapter_metadata"
ROOT = "transformer."  # of every tensor's name, and of every option's
_ALPHA = ".alpha"
_OTHER_TRAINERS = re.compile(r"lora_unet_|lora_te|diffusion_model\.|.*\.lora[._](down|up)\.")


class Update(NamedTuple):
    a: Tensor
    b: Tensor
    rank: int
    scale: float


def is_lora_file(name: str) -> bool:
    """The file itself, or a folder that holds it."""
    return name.endswith(".safetensors") or (absolute(name) / LORA_FILE).exists()


@dataclass(frozen=True)
class LoraFile(AdapterFolder):
    @property
    def file(self) -> epath.Path:
        return self.path / LORA_FILE if self.path.is_dir() else self.path

    @functools.cached_property
    def options(self) -> PeftOptions:
        """A file that has none is applied at a scale of 1, unless a module has an alpha beside it."""
        rank = max((x.shape[0] for x in self._tensors.values() if _is_factor_a(x)), default=1)
        return parse_options(self._given_options or {"r": rank, "lora_alpha": rank}, self.file)

    @functools.cached_property
    def updates(self) -> dict[str, Update]:
        """By diffusers' name for the module."""
        tensors = dict(self._tensors)
        modules = [name.removesuffix(LORA_A) for name, x in tensors.items() if _is_factor_a(x)]
        problems = [f"{name}{LORA_B} is missing" for name in modules if name + LORA_B not in tensors]
        problems += [f"{x.name} is {x.dtype}" for x in tensors.values() if "float" not in x.dtype]
        if any(name.endswith(_ALPHA) for name in tensors):
            problems += [f"{name}{_ALPHA} is missing" for name in modules if name + _ALPHA not in tensors]
        if problems:
            raise self.misfit(problems)
        updates = {}
        for name in modules:
            module = name.removeprefix(ROOT)
            a, b = tensors.pop(name + LORA_A), tensors.pop(name + LORA_B)
            rank = self.options.rank(module) if self._given_options else a.shape[0]
            scale = self.options.scale(module)
            if name + _ALPHA in tensors and tensors[name + _ALPHA].shape in ((), (1,)):
                scale = float(tensors.pop(name + _ALPHA).read().item()) / rank
            updates[module] = Update(a, b, rank, scale)
        if tensors or not updates:
            raise self.misfit([f"{name} is no part of a LoRA update" for name in tensors] or ["it is empty"])
        return updates

    def lora_keys(self, spec: Spec, decoder_block: str) -> dict[str, Any]:
        if decoder_block not in BY_FAMILY:
            raise CheckpointError(
                f"lora.lora_restore_path={self.name} is read as diffusers' LoRA of FLUX or WAN, and this is "
                f"decoder_block={decoder_block}. Name its base in hf_model, or name a whole PEFT folder."
            )
        ours = {module: our_name(module, decoder_block) for module in self.updates}
        if unknown := [self.updates[module].a.name for module in ours if not ours[module]]:
            raise self.misfit([f"{name} has no place in the model" for name in unknown])
        widest = max(self.updates.values(), key=lambda update: (update.rank, update.scale))
        return keys_for(widest.rank, widest.scale or 1, set(ours.values()))

    def reader(self, blueprint: Blueprint, read_base: Callable[[Shapes], Weights]) -> AdapterReader:
        from maxtrain.checkpoints.diffusers.lora_weights import LoraReader

        return LoraReader(self, blueprint)

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        tensors = {tensor.name: tensor for tensor in read_header(self.file)}
        if foreign := next(filter(_OTHER_TRAINERS.match, tensors), None):
            raise CheckpointError(
                f"{self.file} has another trainer's names, such as {foreign}. Have diffusers convert it: "
                "read it with load_lora_weights, and write it with save_lora_weights."
            )
        if of_encoder := next((name for name in tensors if name.startswith("text_encoder")), None):
            raise CheckpointError(
                f"{self.file} also adapts a text encoder ({of_encoder}), which is not implemented. "
                "Merge it with diffusers' fuse_lora, and name that pipeline in hf_model."
            )
        return tensors

    @functools.cached_property
    def _given_options(self) -> dict[str, Any]:
        try:
            given = json.loads(read_metadata(self.file).get(METADATA, "{}"))
            return {name.removeprefix(ROOT): value for name, value in given.items()}
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise CheckpointError(f"{self.file}: its {METADATA} is not a JSON object.") from None


def _is_factor_a(tensor: Tensor) -> bool:
    return tensor.name.endswith(LORA_A) and len(tensor.shape) >= 2 and 0 not in tensor.shape
