"""Which weights the patterns of `adamw_mask` and `trainable_parameters_mask` mean."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from maxtrain.api import WeightInfo
from maxtrain.errors import ConfigError
from maxtrain.layers.layout import without_layer_numbers
from maxtrain.models.maxtext_weights import names_in_any_family, names_matching
from maxtrain.rules import Rules
from maxtrain.settings import Settings


@dataclass(frozen=True)
class Masks(Settings):
    """Layer numbers are left out of the names, so that scanning does not change what a pattern means."""

    adamw_mask: Sequence[str]
    trainable_parameters_mask: Sequence[str]
    decoder_block: str
    rules: Rules

    def freeze(self, info: Mapping[str, WeightInfo]) -> dict[str, WeightInfo]:
        """Marks the weights that `trainable_parameters_mask` leaves out as not trained.

        An adapter is always trained, and beside it only what the patterns name.
        """
        trainable = [name for name in info if info[name].trained]
        if not trainable:
            raise ConfigError("The model has no weight to train.")
        adapter = {name for name in info if info[name].role == "adapter"}
        if not self.trainable_parameters_mask and not adapter:
            return dict(info)
        if idle := self._unmatched(self.trainable_parameters_mask, trainable):
            raise _refusal("trainable_parameters_mask", idle, trainable)
        chosen = adapter | self._matching(self.trainable_parameters_mask, trainable)
        return {name: one._replace(trained=name in chosen) for name, one in info.items()}

    def spared(self, names: Collection[str]) -> set[str]:
        """Those of a model's weights that do not decay."""
        return self._matching(self.adamw_mask, names)

    def check_spared(self, names: Collection[str]) -> list[str]:
        """Returns the patterns for weights that this model lacks, such as biases. Refuses mistyped ones."""
        idle = self._unmatched(self.adamw_mask, names)
        known = names_in_any_family()
        mistyped = [pattern for pattern in idle if not any(re.search(pattern, name) for name in known)]
        if mistyped and self.rules.matches_maxtext_names:
            raise _refusal("adamw_mask", mistyped, names)
        return idle

    def _unmatched(self, patterns: Sequence[str], names: Collection[str]) -> list[str]:
        return [pattern for pattern in patterns if not self._matching([pattern], names)]

    def _matching(self, patterns: Sequence[str], names: Collection[str]) -> set[str]:
        found = set()
        for pattern in patterns:
            if self.rules.matches_maxtext_names:
                found |= names_matching(pattern, names, self.decoder_block)
            else:
                found |= {name for name in names if re.search(pattern, without_layer_numbers(name))}
        return found


def _refusal(key: str, patterns: Sequence[str], names: Collection[str]) -> ConfigError:
    listed = ", ".join(sorted({without_layer_numbers(name) for name in names}))
    return ConfigError(
        f"{key}: no weight matches {' or '.join(map(repr, patterns))}. "
        f"Names have no layer numbers, and this model's are: {listed}."
    )
