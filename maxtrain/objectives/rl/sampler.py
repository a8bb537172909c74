"""Samples completions from the weights in training, with the engine that `decode` uses."""

from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from maxtrain.api import Config, Weights
from maxtrain.config.rl import completion_limit
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.inference.building import allowed_ids, engine_for, serving_model_for
from maxtrain.inference.engine import Engine
from maxtrain.inference.replies import new_text
from maxtrain.inference.scheduler import Request, serve
from maxtrain.inference.stop_strings import StopStrings
from maxtrain.runtime.mesh import filled_batch

_TRAINING = 0
_EVALUATION = 1


def engine_for_rounds(config: Config, mesh: Mesh, allowed: np.ndarray | None = None) -> Engine:
    """Every prompt fits its smallest bucket, so the first round compiles all that later ones need."""
    prompts = config.batch_size
    if config.rollout_micro_batch_size > 0:
        prompts = min(prompts, config.rollout_micro_batch_size)
    sequences = prompts * config.rl.num_generations
    slots = filled_batch(mesh, sequences * mesh.size, sequences)
    length = config.max_prefill_predict_length + completion_limit(config)
    return engine_for(config, serving_model_for(config, mesh), slots, length, allowed)


class CompletionSampler:
    def __init__(self, config: Config, mesh: Mesh, tokenizer: Tokenizer):
        self.engine = engine_for_rounds(config, mesh, allowed_ids(tokenizer, config.vocab_size))
        self._tokenizer = tokenizer
        self._seed: int = config.init_weights_seed
        self._temperature: float = config.decode_sampling_temperature
        self._limit = completion_limit(config)
        self._stop_strings: Sequence[str] = config.stop_strings
        self._has_stop_string = StopStrings(tokenizer, self._stop_strings)
        self._stop_ids = set(tokenizer.stop_ids) | self._has_stop_string.special_ids

    def load(self, weights: Weights) -> None:
        self.engine.load(weights)

    def __call__(self, prompts: Sequence[list[int]], number: int, *, training: bool) -> list[Request]:
        """A completion's draws depend only on the run's seed, the round's `number` and its place here."""
        entropy = [self._seed, _TRAINING if training else _EVALUATION, number]
        self.engine.seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        has_stop_string = self._has_stop_string if self._stop_strings else None
        requests = [Request(prompt, self._limit, has_stop_string=has_stop_string) for prompt in prompts]
        for _ in serve(self.engine, requests, self._stop_ids, log_probs_at=self._temperature):
            pass
        return requests

    def text_of(self, request: Request) -> str:
        """It includes a stop string, and no stop token."""
        tokens = request.tokens[:-1] if request.finish_reason == "stop" else request.tokens
        text = new_text(self._tokenizer, request.prompt, tokens)
        ends = [text.index(stop) + len(stop) for stop in self._stop_strings if stop in text]
        return text[: min(ends, default=len(text))]
