"""Distillation: the model learns a teacher's distribution over each next token, beside the data's own."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from maxtrain.api import Batch, Config, Sums
from maxtrain.config import tokenizer_choice
from maxtrain.config.teacher import teacher_config
from maxtrain.objectives.heads import divergence
from maxtrain.objectives.language import balance_loss
from maxtrain.objectives.next_token import NextToken
from maxtrain.runtime import process


@dataclass(frozen=True)
class _Annealed:
    """A value that moves from `start` to `end` over the first `steps`."""

    start: float
    end: float
    shape: str
    steps: int

    def at(self, step: Array | int) -> Array | float:
        if self.shape == "constant":
            return self.start
        progress = jnp.minimum(step / self.steps, 1)
        if self.shape == "cosine":
            progress = (1 - jnp.cos(jnp.pi * progress)) / 2
        return self.start + (self.end - self.start) * progress


class Distillation(NextToken):
    """Evaluation uses the first step's alpha and temperature, so that its losses can be compared."""

    name = "distillation"

    def __init__(self, config: Config):
        super().__init__(config)
        teacher, notices = teacher_config(config)
        for notice in notices:
            process.warn(notice)
        if not config.dry_run:
            tokenizer_choice.check_shared(config, teacher)
        self.format.id_limit = teacher.vocab_size
        self.companions = {"teacher": teacher}
        steps = config.learning_rate_schedule_steps
        if steps == -1:
            steps = config.steps
        self._alpha = _Annealed(
            config.distill_alpha, config.distill_alpha_end, config.distill_alpha_schedule, steps
        )
        self._temperature = _Annealed(
            config.distill_temperature,
            config.distill_temperature_end,
            config.distill_temperature_schedule,
            steps,
        )
        self._step: Array | int = 0

    def at_step(self, step: Array) -> Self:
        other = copy.copy(self)
        other._step = step
        return other

    def loss(
        self, models: Mapping[str, Any], batch: Batch, key: Array | None, count: Array
    ) -> tuple[Array, Sums]:
        hidden, layers = self.hidden(models["model"], batch, key)
        # Only synthetic data has ids that the teacher lacks. Any other is refused as it is read.
        known_ids = jnp.minimum(batch["inputs"], models["teacher"].spec.vocab_size - 1)
        teacher_hidden, _ = self.hidden(models["teacher"], batch | {"inputs": known_ids}, None)
        parts = divergence(
            (models["model"], hidden),
            (models["teacher"], teacher_hidden),
            batch["targets"],
            self.target_weights(batch) / count,
            alpha=self._alpha.at(self._step),
            temperature=self._temperature.at(self._step),
            z_multiplier=self.z_loss_multiplier,
            sparse="loss_weights" in batch,
        )
        balance = balance_loss(layers, self.load_balance_loss_weight, count)
        sums = {
            "divergence": parts.divergence,
            "lm_loss": parts.cross_entropy,
            "z_loss": parts.z_loss,
            "moe_lb_loss": balance,
            "layers": layers,
        }
        return parts.loss + balance, sums
