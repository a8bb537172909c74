"""Prompts for a model to complete in reinforcement learning, each with the columns that its rewards read."""

import copy
import json
import random
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from maxtrain.api import Config, Field
from maxtrain.data.conversations import TemplateFormat
from maxtrain.data.formats import in_vocabulary
from maxtrain.data.messages import Message
from maxtrain.data.shapes import Conversation, find_prompt, read_prompt
from maxtrain.data.tokenizers import with_special_tokens
from maxtrain.errors import ConfigError
from maxtrain.runtime.paths import absolute

__all__ = ["Prompt", "PromptFormat"]

TAG_KEYS = ("reasoning_start_token", "reasoning_end_token", "solution_start_token", "solution_end_token")
_ANSWER_COLUMNS = ("answer", "solution", "expected_answer")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_BUILT_IN_TEMPLATE = {
    "TEMPLATE": "{question}\n{system_prompt}",
    "SYSTEM_PROMPT": (
        "Think in {reasoning_start_token}{reasoning_end_token}, "
        "then answer in {solution_start_token}{solution_end_token}."
    ),
}
_LARGEST_TERM = 99
_HELD_OUT_SUMS = 200


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: list[int]
    text: str  # as the model sees it
    messages: list[Message] | None  # if the data holds messages, and not text
    columns: Mapping[str, Any]


class QuestionTemplate(NamedTuple):
    """The text that a question is put into."""

    text: str
    values: Mapping[str, str]

    def __call__(self, question: str) -> str:
        return _filled(self.text, {**self.values, "question": question})


class PromptFormat(TemplateFormat):
    """Its one field holds a `Prompt`, and stays on the host. A prompt that is too long is left out.

    A subclass may override `encode`, and give this one a record of a shape that it knows.
    """

    name = "prompts"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.fields = {"prompt": Field((), "object")}
        self.token_shape = (config.max_target_length,)  # of a prompt with its completion
        self.longest: int = config.max_prefill_predict_length
        self._add_bos: bool | None = config.add_bos
        self._vocab_size: int = config.vocab_size
        self._has_built_in_rewards = not config.reward_functions_path
        self._question_template = _question_template(config)
        self._text_is_a_question = config.use_chat_template or bool(config.data_template_path)

    def encode(self, record: Mapping[str, Any]) -> Any:
        prompt = self.read(record)
        return {"prompt": prompt} if len(prompt.ids) <= self.longest else None

    def without_limit(self) -> Self:
        """A copy that keeps prompts of any length."""
        other = copy.copy(self)
        other.longest = sys.maxsize
        return other

    def read(self, record: Mapping[str, Any]) -> Prompt:
        """The record's prompt, however long it is. Raises `ValueError`."""
        found = read_prompt(record, self.named_columns)
        columns, holds_messages = find_prompt(record, self.named_columns)
        if isinstance(found, str) and self._text_is_a_question:
            found = Conversation([{"role": "user", "content": found}])

        messages = None
        if isinstance(found, str):
            columns.setdefault("question", found)
            text, ids = self._plain(found)
        else:
            columns.setdefault("question", found.messages[-1]["content"])
            messages = found.messages if holds_messages else None
            text, ids = self._chat(found) if holds_messages else self._question(found)
        if not ids:
            raise ValueError("the prompt is empty")
        in_vocabulary(np.array(ids), self._vocab_size)
        if self._has_built_in_rewards:
            columns["answer"] = _answer_in(columns, self.named_columns[1:] or _ANSWER_COLUMNS)
        return Prompt(ids, text, messages, columns)

    def built_in_records(self, held_out: bool) -> Sequence[Mapping[str, Any]]:
        """Sums, whose answers a reward can check."""
        terms = range(_LARGEST_TERM + 1)
        sums = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in terms for b in terms]
        generator = random.Random(0)  # Only its `random` is promised to stay the same in every Python.
        sums.sort(key=lambda _: generator.random())
        return sums[:_HELD_OUT_SUMS] if held_out else sums[_HELD_OUT_SUMS:]

    def _question(self, found: Conversation) -> tuple[str, list[int]]:
        """A model without a chat template gets the question as text."""
        *earlier, last = found.messages
        content = self._question_template(last["content"]) if self._question_template else last["content"]
        if not (self.tokenizer.chat_template or earlier or found.tools):
            return self._plain(content + "\n")
        return self._chat(found._replace(messages=[*earlier, last | {"content": content}]))

    def _chat(self, found: Conversation) -> tuple[str, list[int]]:
        text = self.template.render(
            found.messages, found.tools, found.variables, add_generation_prompt=True
        ).text
        return text, self.tokenizer.encode_rendered(text).ids

    def _plain(self, text: str) -> tuple[str, list[int]]:
        text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        ids = self.tokenizer.encode_rendered(text).ids
        return text, with_special_tokens(self.tokenizer, ids, self._add_bos, add_eos=False)


def _answer_in(columns: Mapping[str, Any], names: Sequence[str]) -> Any:
    for name in names:
        if columns.get(name) not in (None, "", []):
            return columns[name]
    raise ValueError(
        f"the built-in reward needs the right answer, in a column named {' or '.join(names)}. "
        "Add it, or name your own rewards with reward_functions_path and reward_functions"
    )


def _question_template(config: Config) -> QuestionTemplate | None:
    """The built-in one asks for what the built-in rewards look for, so it goes with those alone."""
    if config.reward_functions_path and not config.data_template_path:
        return None
    parts = _read_template(config.data_template_path) if config.data_template_path else _BUILT_IN_TEMPLATE
    tags = {name: config[name] for name in TAG_KEYS}
    system_prompt = _filled(parts.get("SYSTEM_PROMPT", ""), tags)
    return QuestionTemplate(parts["TEMPLATE"], tags | {"system_prompt": system_prompt})


def _read_template(path: str) -> Mapping[str, str]:
    try:
        parts = json.loads(absolute(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read data_template_path={path} as JSON: {error}") from None
    texts = [parts.get("TEMPLATE"), parts.get("SYSTEM_PROMPT", "")] if isinstance(parts, dict) else [None]
    if not all(isinstance(text, str) for text in texts) or "{question}" not in parts["TEMPLATE"]:
        raise ConfigError(
            f"data_template_path={path} must hold an object such as "
            '{"SYSTEM_PROMPT": "Be brief.", "TEMPLATE": "{system_prompt} {question}"}.'
        )
    return parts


def _filled(template: str, values: Mapping[str, str]) -> str:
    """As `str.format`, except that other braces stay, such as those of \\boxed{}."""

    def replacement(match: re.Match[str]) -> str:
        return values.get(match[1], match[0]) if match[1] else match[0][0]

    return _PLACEHOLDER.sub(replacement, template)
