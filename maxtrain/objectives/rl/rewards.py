"""Loads the reward functions, calls each as MaxText or TRL would, and checks what it gives."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from maxtrain.api import Config
from maxtrain.config.plugins import import_file
from maxtrain.data.prompts import Prompt
from maxtrain.errors import ConfigError, DataError
from maxtrain.objectives.rl import builtin_rewards

Reward = Callable[..., Any]


class Completion(NamedTuple):
    prompt: Prompt
    text: str
    ids: list[int]


@dataclass
class Scores:
    """What the functions made of a round's completions, as JSON data."""

    # For each function's name, a reward for each completion. It is None where the function does not apply.
    rewards: dict[str, list[float | None]] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)  # from TRL's `log_metric`
    notes: dict[str, list[str]] = field(default_factory=dict)  # from its `log_extra`

    def totals(self) -> list[float]:
        return [sum(filter(None, rewards), 0.0) for rewards in zip(*self.rewards.values(), strict=True)]


class Rewards:
    def __init__(self, config: Config):
        self._config = config
        self._functions = _load(config.reward_functions_path, config.reward_functions)
        self.names = list(self._functions)

    def __call__(self, completions: Sequence[Completion], step: int | None) -> Scores:
        """Raises `DataError` if a function fails, or gives anything but a number for each completion."""
        scores = Scores()
        for name, function in self._functions.items():
            parameters = inspect.signature(function).parameters
            keywords = self._keywords(completions, as_text="tmvp_config" in parameters)
            keywords |= self._trl_helpers(scores, step)
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                keywords = {key: value for key, value in keywords.items() if key in parameters}
            scores.rewards[name] = _checked(name, _call(name, function, keywords), completions)
        for completion, *rewards in zip(completions, *scores.rewards.values(), strict=True):
            if all(reward is None for reward in rewards):
                names = ", ".join(scores.rewards)
                raise DataError(f"Every reward ({names}) gave None for {_describe(completion)}.")
        return scores

    def _keywords(self, completions: Sequence[Completion], as_text: bool) -> dict[str, Any]:
        """MaxText's functions get text. TRL's get messages wherever the data's prompt is messages."""
        prompts = [completion.prompt for completion in completions]
        names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
        columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        pairs = [_as_given(completion, as_text) for completion in completions]
        return columns | {
            "prompts": [prompt for prompt, _ in pairs],
            "completions": [reply for _, reply in pairs],
            "completion_ids": [list(completion.ids) for completion in completions],
            "tmvp_config": self._config,
        }

    def _trl_helpers(self, scores: Scores, step: int | None) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            scores.figures[name] = float(value)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            scores.notes[column] = [str(value) for value in values]

        steps = self._config.steps
        state = SimpleNamespace(global_step=steps if step is None else step, max_steps=steps)
        return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}


def _load(path: str, listed: str) -> dict[str, Reward]:
    names = [name.strip("[] '\"") for name in listed.split(",") if name.strip()]
    if not (path or names):
        return {"exact_format": builtin_rewards.exact_format, "exact_answer": builtin_rewards.exact_answer}
    if not path:
        raise ConfigError(
            f"reward_functions={listed} needs reward_functions_path, the file that defines them. "
            "A stored run never imports code, so its config.yml leaves that key out."
        )
    if not names:
        raise ConfigError(f"reward_functions_path={path} needs reward_functions, the names to call in it.")
    if len(set(names)) < len(names):
        raise ConfigError(f"reward_functions={listed} names a function twice.")
    module = import_file(path, "reward_functions_path")
    for name in names:
        if not callable(getattr(module, name, None)):
            found = ", ".join(name for name, _ in inspect.getmembers(module, inspect.isfunction))
            raise ConfigError(f"reward_functions: {path} has no function {name}. It has: {found or 'none'}.")
    return {name: getattr(module, name) for name in names}


def _as_given(completion: Completion, as_text: bool) -> tuple[Any, Any]:
    """The prompt and the completion, in the form that a function gets them."""
    prompt = completion.prompt
    if as_text or prompt.messages is None:
        return prompt.text, completion.text
    return [dict(message) for message in prompt.messages], [{"role": "assistant", "content": completion.text}]


def _call(name: str, function: Reward, keywords: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(**keywords)
    except TypeError as error:
        raise DataError(
            f"The reward {name} cannot be called: {error}. Beside prompts, completions and tmvp_config, "
            "each of its arguments must be a column of the data."
        ) from None
    try:
        result = function(**keywords)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return list(result) if inspect.isgenerator(result) else result
    except (Exception, SystemExit) as error:  # A user's function can fail as any program can.
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in frames if frame.name == name), frames[-1])
        raise DataError(
            f"The reward {name} failed at {frame.filename}, line {frame.lineno}: "
            f"{type(error).__name__}: {error}"
        ) from error


def _checked(name: str, result: Any, completions: Sequence[Completion]) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise DataError(f"The reward {name} must give a number for each completion, not {result!r:.60}.")
    if len(values) != len(completions):
        raise DataError(f"The reward {name} gave {len(values)} numbers for {len(completions)} completions.")
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not _is_finite_number(value):
            raise DataError(
                f"The reward {name} gave {value!r:.60}, which is no finite number, "
                f"for {_describe(completion)}."
            )
    return [None if value is None else float(value) for value in values]


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _describe(completion: Completion) -> str:
    return f"the completion {completion.text[:60]!r} of the prompt that ends {completion.prompt.text[-60:]!r}"
