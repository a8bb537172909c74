"""The rewards that apply unless the user names their own. They are written as a user's would be."""

from typing import Any

import numpy as np

from maxtrain.api import Config
from maxtrain.objectives.rl import answers


def exact_format(completions: list[str], tmvp_config: Config) -> list[float]:
    """`reward_exact_format_match` for a block of reasoning that is followed by a block with an answer."""
    reward = tmvp_config.reward_exact_format_match
    return [reward if _has_format(completion, tmvp_config) else 0.0 for completion in completions]


def exact_answer(completions: list[str], answer: list[Any], tmvp_config: Config) -> list[float]:
    """`reward_exact_answer` for the answer of the `answer` column, or for any of a list of them."""
    rewards = []
    for completion, accepted in zip(completions, answer, strict=True):
        guess = _final_answer(completion, tmvp_config)
        truths = accepted if isinstance(accepted, list) else [accepted]
        is_right = guess and any(answers.is_same_answer(guess, _right_answer(truth)) for truth in truths)
        rewards.append(tmvp_config.reward_exact_answer if is_right else 0.0)
    return rewards


def _has_format(completion: str, config: Config) -> bool:
    _, _, reasoning = completion.partition(config.reasoning_start_token)
    _, _, after = reasoning.partition(config.reasoning_end_token)
    answer = answers.last_block(after, config.solution_start_token, config.solution_end_token)
    return bool(answer and answer.strip())


def _final_answer(completion: str, config: Config) -> str | None:
    block = answers.last_block(completion, config.solution_start_token, config.solution_end_token)
    if block is not None:
        return answers.marked_answer(block) or block
    return answers.marked_answer(completion) or answers.last_number(completion)


def _right_answer(truth: Any) -> str:
    """The column may hold a worked solution, as GSM8K's does."""
    if isinstance(truth, float):
        return np.format_float_positional(truth)
    return answers.marked_answer(str(truth)) or str(truth)
