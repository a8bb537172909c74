"""Learning from pairs of a chosen and a rejected reply: DPO and its relatives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from maxtrain.api import Batch, Config, Sums
from maxtrain.data.preferences import PreferenceFormat
from maxtrain.objectives.sequences import SequenceObjective
from maxtrain.settings import Settings

BySide = Float[Array, "pairs 2"]  # the chosen reply's, and then the rejected one's
ByPair = Float[Array, " pairs"]
_SMALLEST_SURPRISE = 1e-7  # keeps the odds of a certain reply finite


@dataclass(frozen=True)
class DpoSettings(Settings):
    group = "dpo"

    algo: str
    dpo_beta: float
    dpo_label_smoothing: float
    orpo_lambda: float
    simpo_gamma: float


class Pairs(NamedTuple):
    """What the losses are made from."""

    log_probs: BySide  # summed over a reply's tokens
    log_ratios: BySide  # the same, less the reference's
    lengths: BySide
    chosen_cross_entropy: ByPair  # the mean over the prompt and the chosen reply, if the loss asks for it


def _margin(rewards: BySide) -> ByPair:
    return rewards[:, 0] - rewards[:, 1]


def _logistic(margin: ByPair, smoothing: float) -> ByPair:
    return -(1 - smoothing) * jax.nn.log_sigmoid(margin) - smoothing * jax.nn.log_sigmoid(-margin)


def _dpo(pairs: Pairs, keys: DpoSettings) -> tuple[ByPair, BySide]:
    rewards = keys.dpo_beta * pairs.log_ratios
    return _logistic(_margin(rewards), keys.dpo_label_smoothing), rewards


def _hinge(pairs: Pairs, keys: DpoSettings) -> tuple[ByPair, BySide]:
    rewards = keys.dpo_beta * pairs.log_ratios
    return jax.nn.relu(1 - _margin(rewards)), rewards


def _ipo(pairs: Pairs, keys: DpoSettings) -> tuple[ByPair, BySide]:
    margin = _margin(pairs.log_ratios / pairs.lengths)
    return (margin - 1 / (2 * keys.dpo_beta)) ** 2, keys.dpo_beta * pairs.log_ratios


def _simpo(pairs: Pairs, keys: DpoSettings) -> tuple[ByPair, BySide]:
    rewards = keys.dpo_beta * pairs.log_probs / pairs.lengths
    return _logistic(_margin(rewards) - keys.simpo_gamma, keys.dpo_label_smoothing), rewards


def _orpo(pairs: Pairs, keys: DpoSettings) -> tuple[ByPair, BySide]:
    means = pairs.log_probs / pairs.lengths
    log_odds = means - jnp.log(-jnp.expm1(jnp.minimum(means, -_SMALLEST_SURPRISE)))
    losses = pairs.chosen_cross_entropy - keys.orpo_lambda * jax.nn.log_sigmoid(_margin(log_odds))
    return losses, keys.orpo_lambda * means


class Algorithm(NamedTuple):
    losses: Callable[[Pairs, DpoSettings], tuple[ByPair, BySide]]  # each pair's loss, and each reply's reward
    has_reference: bool = True
    trains_prompt: bool = False


ALGORITHMS = {
    "dpo": Algorithm(_dpo),
    "hinge": Algorithm(_hinge),
    "ipo": Algorithm(_ipo),
    "simpo": Algorithm(_simpo, has_reference=False),
    "orpo": Algorithm(_orpo, has_reference=False, trains_prompt=True),
}


class Dpo(SequenceObjective):
    name = "dpo"

    def __init__(self, config: Config):
        super().__init__(config)
        self.format = PreferenceFormat(config)
        self._settings = DpoSettings.of(config)
        self._algorithm = ALGORITHMS[self._settings.algo]
        if self._algorithm.has_reference:
            self.companions = {"reference": config}

    def count(self, batch: Batch) -> Array:
        return jnp.sum(_is_pair(batch))

    def loss(
        self, models: Mapping[str, Any], batch: Batch, key: Array | None, count: Array
    ) -> tuple[Array, Sums]:
        pairs, layers = self._pairs(models, batch, key)
        losses, rewards = self._algorithm.losses(pairs, self._settings)

        def share(values: ByPair) -> Array:
            return jnp.sum(jnp.where(_is_pair(batch), values, 0)) / count

        balance = self.balance_loss(layers, batch, count)
        sums = {
            "chosen_reward": share(rewards[:, 0]),
            "rejected_reward": share(rewards[:, 1]),
            "reward_margin": share(_margin(rewards)),
            "reward_accuracy": share(_margin(rewards) > 0),
            "chosen_log_prob": share(pairs.log_probs[:, 0]),
            "rejected_log_prob": share(pairs.log_probs[:, 1]),
            "tokens_per_pair": share(pairs.lengths.sum(1)),
            "moe_lb_loss": balance,
            "layers": layers,
        }
        return share(losses) + balance, sums

    def _pairs(self, models: Mapping[str, Any], batch: Batch, key: Array | None) -> tuple[Pairs, Sums]:
        in_reply = batch["loss_weights"] != 0
        in_chosen = batch["segment_ids"][:, 0] != 0
        scored = in_reply.at[:, 0].set(in_chosen) if self._algorithm.trains_prompt else in_reply
        by_token, layers = self.log_probs(models["model"], batch | {"loss_weights": scored}, key)
        of_replies = jnp.where(in_reply, by_token, 0)
        ratios = of_replies
        if self._algorithm.has_reference:
            # Token by token, since the sums are large and nearly equal.
            ratios -= self.log_probs(models["reference"], batch)[0]
        pairs = Pairs(
            log_probs=of_replies.sum(-1),
            log_ratios=ratios.sum(-1),
            lengths=jnp.maximum(in_reply.sum(-1), 1),
            chosen_cross_entropy=-by_token[:, 0].sum(-1) / jnp.maximum(in_chosen.sum(-1), 1),
        )
        return pairs, layers


def _is_pair(batch: Batch) -> Array:
    """False for the rows past the end of the data."""
    return (batch["loss_weights"] != 0).any((1, 2))
