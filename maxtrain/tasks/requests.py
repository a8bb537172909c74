"""What the harness asks of a model, as token ids that fit its context."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from maxtrain.inference.sampling import Sampler


class Continuation(NamedTuple):
    """Asks for the log-probability of `targets`, which are predicted at the last positions of `inputs`."""

    inputs: tuple[int, ...]
    targets: tuple[int, ...]


class Score(NamedTuple):
    log_prob: float
    is_greedy: bool  # whether each target is the likeliest token


class Prompt(NamedTuple):
    """Asks for the text that follows `ids`, until it holds one of `until` or has `limit` tokens."""

    ids: tuple[int, ...]
    limit: int
    until: tuple[str, ...]
    sampler: Sampler


class Responder(Protocol):
    """Answers requests, in their order."""

    def score(self, continuations: Sequence[Continuation]) -> list[Score]: ...

    def generate(self, prompts: Sequence[Prompt]) -> list[str]: ...
