"""GRPO's rounds: a group of completions for each prompt, rewarded and compared within the group."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from maxtrain.api import Config, Field, Rollout, Round, Weights
from maxtrain.config.rl import completion_limit
from maxtrain.data.packing import FIELDS, LOSS_WEIGHTS
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.errors import ConfigError, DataError
from maxtrain.inference.scheduler import Request
from maxtrain.objectives.rl.rewards import Completion, Rewards, Scores
from maxtrain.objectives.rl.sampler import CompletionSampler, engine_for_rounds
from maxtrain.runtime import process

_STD_EPSILON = 1e-6


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardizes each row of [groups, completions]. Equal rewards give exact zeros."""
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    advantages = centred / (rewards.std(axis=1, ddof=1, keepdims=True) + _STD_EPSILON)
    return np.where(np.ptp(rewards, axis=1, keepdims=True) > 0, advantages, 0.0)


class GroupRollout(Rollout):
    def __init__(self, config: Config):
        if config.decode_sampling_strategy == "greedy" or not config.decode_sampling_temperature:
            raise ConfigError(
                "GRPO compares different completions of a prompt, so it needs decode_sampling_temperature "
                "above 0, and a decode_sampling_strategy other than greedy."
            )
        self._config = config
        self._group_size: int = config.rl.num_generations
        self._rewards = Rewards(config)
        self.examples = config.batch_size
        self.rows = config.batch_size * self._group_size
        self.steps = config.rl.num_iterations
        sequence = Field((config.max_target_length,), "int32", ("length",))
        self.fields = {
            **dict.fromkeys((*FIELDS, LOSS_WEIGHTS), sequence),
            "sampled_log_probs": sequence._replace(dtype="float32"),
            "advantages": Field((), "float32"),
        }

    def describe(self) -> str:
        limit = completion_limit(self._config)
        return (
            f"{self.examples} x {self._group_size} completions of up to {limit} tokens, "
            f"rewarded by {', '.join(self._rewards.names)}"
        )

    def memory(self, mesh: Mesh) -> dict[str, int]:
        return {"sampler": sum(engine_for_rounds(self._config, mesh).needs.values())}

    def start(self, mesh: Mesh, tokenizer: Tokenizer | None) -> None:
        if tokenizer is None:
            raise DataError("Rewards read text, but the run has no tokenizer. Set tokenizer_path.")
        self._sampler = CompletionSampler(self._config, mesh, tokenizer)

    def load(self, weights: Weights) -> None:
        self._sampler.load(weights)

    def play(self, examples: Mapping[str, Any], number: int, *, training: bool) -> Round:
        prompts = np.repeat(examples["prompt"], self._group_size)
        requests = self._sampler([prompt.ids for prompt in prompts], number, training=training)
        completions = [
            Completion(prompt, self._sampler.text_of(request), request.tokens)
            for prompt, request in zip(prompts, requests, strict=True)
        ]
        scores = self._score(completions, step=number if training else None)
        advantages = group_advantages(np.reshape(scores.totals(), (-1, self._group_size)))
        return Round(
            rows=self.rows_of(requests, advantages.ravel()),
            figures=_figures(requests, scores, advantages),
            samples=self._samples(completions, requests, scores, advantages.ravel()),
        )

    def _score(self, completions: Sequence[Completion], step: int | None) -> Scores:
        """The leader scores for all, so that processes agree even where a reward is random, or fails."""
        report: dict[str, Any] = {}
        failure = None
        if process.is_leader():
            try:
                report = dataclasses.asdict(self._rewards(completions, step))
            except DataError as error:
                failure = error
                report = {"failure": str(error)}
        report = process.gather(report)[0]
        if "failure" in report:
            raise failure or DataError(report["failure"])
        return Scores(**report)

    def rows_of(self, requests: Sequence[Request], advantages: np.ndarray) -> dict[str, np.ndarray]:
        """One row for each finished request, in which only the completion is trained."""
        rows = {name: np.zeros((len(requests), *x.shape), x.dtype) for name, x in self.fields.items()}
        for row, request in enumerate(requests):
            ids = request.prompt + request.tokens
            length = len(ids) - 1
            completion = slice(len(request.prompt) - 1, length)
            rows["inputs"][row, :length] = ids[:-1]
            rows["targets"][row, :length] = ids[1:]
            rows["positions"][row, :length] = np.arange(length)
            rows["segment_ids"][row, :length] = 1
            rows[LOSS_WEIGHTS][row, completion] = 1
            rows["sampled_log_probs"][row, completion] = request.log_probs
        rows["advantages"][:] = advantages
        return rows

    def _samples(
        self,
        completions: Sequence[Completion],
        requests: Sequence[Request],
        scores: Scores,
        advantages: np.ndarray,
    ) -> list[dict[str, Any]]:
        totals = scores.totals()
        samples = [
            {
                "prompt": completion.prompt.text,
                "completion": completion.text,
                "reward": totals[row],
                "rewards": {name: rewards[row] for name, rewards in scores.rewards.items()},
                "advantage": advantages[row].item(),
                "length": len(completion.ids),
                "finish_reason": requests[row].finish_reason,
                **{f"notes/{name}": notes[row] for name, notes in scores.notes.items() if row < len(notes)},
            }
            for row, completion in enumerate(completions)
        ]
        most = self._config.rl.samples_to_log
        return samples if most == -1 else samples[:most]


def _figures(requests: Sequence[Request], scores: Scores, advantages: np.ndarray) -> dict[str, float]:
    totals = np.reshape(scores.totals(), advantages.shape)
    figures = {
        "reward": totals.mean(),
        "reward_std": totals.std(axis=1, ddof=1).mean(),
        "no_signal_fraction": np.mean(~advantages.any(axis=1)),
        "completion_length": np.mean([len(request.tokens) for request in requests]),
        "truncated_fraction": np.mean([request.finish_reason == "length" for request in requests]),
    }
    for name, rewards in scores.rewards.items():
        if given := [reward for reward in rewards if reward is not None]:
            figures[f"rewards/{name}"] = np.mean(given)
    figures |= {f"notes/{name}": value for name, value in scores.figures.items()}
    return {name: float(value) for name, value in figures.items()}
