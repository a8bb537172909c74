"""Continues the tasks' prompts with the decoding engine."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from maxtrain.api import Config, Weights
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.inference.building import cache_length, serving_model_for
from maxtrain.inference.engine import Engine
from maxtrain.inference.model import ServingModel
from maxtrain.inference.sampling import Sampler
from maxtrain.inference.scheduler import Request, serve
from maxtrain.inference.stop_strings import StopStrings
from maxtrain.runtime.memory import MemoryBudget
from maxtrain.runtime.mesh import filled_batch
from maxtrain.tasks.progress import progress_bar
from maxtrain.tasks.requests import Prompt

_TOKENS_BETWEEN_POLLS = 16


class _Shape(NamedTuple):
    """What an engine's programs are compiled for."""

    sampler: Sampler
    slots: int
    length: int


class Generator:
    """Keeps an engine for each way of sampling, so the same prompts with other weights compile nothing.

    An engine holds its copy of the weights, and its cache, only during a call.
    """

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Tokenizer, rows: int):
        self._config = config
        self._mesh = mesh
        self._tokenizer = tokenizer
        self._rows = rows
        self._engines: dict[_Shape, Engine] = {}

    def needed_bytes(self, prompts: Sequence[Prompt]) -> int:
        """On one device, beside the weights that are passed in."""
        engines = [self._engine(group) for group in _by_sampler(prompts)]
        return max((sum(engine.needs.values()) for engine in engines), default=0)

    def __call__(self, weights: Weights, prompts: Sequence[Prompt], poll: Callable[[], None]) -> list[str]:
        """A text may run a little past its stop. `poll` is called often, and may raise to end the work."""
        texts: dict[int, str] = {}
        for group in _by_sampler(prompts):
            engine = self._engine(group)
            replies = [self._request(prompt) for prompt in group.values()]
            try:
                engine.load(weights)
                self._serve(engine, replies, poll)
            finally:
                engine.weights.clear()
            texts |= {index: self._text(reply) for index, reply in zip(group, replies, strict=True)}
        return [texts[index] for index in range(len(prompts))]

    def _request(self, prompt: Prompt) -> Request:
        return Request(
            list(prompt.ids), prompt.limit, has_stop_string=StopStrings(self._tokenizer, prompt.until)
        )

    def _text(self, reply: Request) -> str:
        """Decoded without the prompt, as the harness's own models do."""
        return self._tokenizer.decode(reply.tokens[:-1] if reply.finish_reason == "stop" else reply.tokens)

    def _serve(self, engine: Engine, replies: Sequence[Request], poll: Callable[[], None]) -> None:
        with progress_bar(total=len(replies), desc="generating", unit="prompt") as bar:
            for count, _ in enumerate(serve(engine, replies, set(self._tokenizer.stop_ids))):
                if count % _TOKENS_BETWEEN_POLLS == 0:
                    poll()
                    bar.update(sum(bool(reply.finish_reason) for reply in replies) - bar.n)

    @functools.cached_property
    def _model(self) -> ServingModel:
        return serving_model_for(self._config, self._mesh)

    def _engine(self, group: dict[int, Prompt]) -> Engine:
        config = self._config
        prompts = list(group.values())
        longest = max(len(prompt.ids) + prompt.limit for prompt in prompts)
        shape = _Shape(
            sampler=prompts[0].sampler,
            slots=filled_batch(self._mesh, self._rows, len(prompts)),
            length=cache_length(longest, config.max_target_length),
        )
        if shape not in self._engines:
            self._engines[shape] = Engine(
                self._model,
                shape.sampler,
                MemoryBudget.of(config),
                slots=shape.slots,
                length=shape.length,
                smallest_bucket=config.max_prefill_predict_length,
                seed=config.init_weights_seed,
            )
        return self._engines[shape]


def _by_sampler(prompts: Sequence[Prompt]) -> list[dict[int, Prompt]]:
    """Groups of the prompts that sample alike, each by its index."""
    groups: dict[Sampler, dict[int, Prompt]] = collections.defaultdict(dict)
    for index, prompt in enumerate(prompts):
        groups[prompt.sampler][index] = prompt
    return list(groups.values())
