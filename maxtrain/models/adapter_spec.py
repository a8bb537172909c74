"""What a model's adapter is, and what its weights are called. This needs no JAX."""

from collections.abc import Collection
from dataclasses import dataclass

from maxtrain.errors import ConfigError
from maxtrain.layers.layout import without_layer_numbers
from maxtrain.models.maxtext_weights import names_matching
from maxtrain.settings import Settings

# What follows a module's name, such as "layers.3.mlp.up", in the names of its weights.
KERNEL = ".kernel"
FACTORS = (".lora.a", ".lora.b")
PACKED = (".packed.codes", ".packed.scales")


@dataclass(frozen=True)
class LoraSettings(Settings):
    group = "lora"

    enable_lora: bool
    lora_rank: int
    lora_alpha: float
    lora_module_path: str
    lora_weight_qtype: str
    lora_tile_size: int
    lora_restore_path: str


@dataclass(frozen=True)
class AdapterSpec(Settings):
    lora: LoraSettings
    decoder_block: str  # MaxText's paths depend on it

    @property
    def scale(self) -> float:
        return self.lora.lora_alpha / self.lora.lora_rank

    def choose(
        self, projections: Collection[str], routers: Collection[str], plain: Collection[str] = ()
    ) -> set[str]:
        """The modules that get an update. Routers and `plain` ones do only if the pattern asks for them."""
        pattern = self.lora.lora_module_path
        if not projections:
            raise ConfigError("LoRA adapts maxtrain.layers.linear.Linear modules, and this model has none.")
        if not pattern:
            return set(projections)
        projections = [*projections, *plain]
        modules = [*projections, *routers]
        names_routers = "router" in pattern or "/gate" in pattern  # and not just `out`, which is in the word
        kernels = [module + KERNEL for module in (modules if names_routers else projections)]
        found = names_matching(pattern, kernels, self.decoder_block)
        found |= names_matching(pattern, kernels, self.decoder_block, without_leaf=True)
        if not found:
            listed = ", ".join(sorted({without_layer_numbers(module) for module in modules}))
            raise ConfigError(
                f"lora.lora_module_path: no module matches {pattern!r}. "
                f"Names have no layer numbers, and this model's are: {listed}."
            )
        return {kernel.removesuffix(KERNEL) for kernel in found}


def module_of(weight: str) -> str | None:
    """The module whose matrix this weight is, or is a part of. None for any other weight."""
    for ending in (KERNEL, *FACTORS, *PACKED):
        if weight.endswith(ending):
            return weight.removesuffix(ending)
    return None
