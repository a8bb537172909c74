"""Finds a conversation, a preference pair or a prompt in a record, from the columns that it has.

`columns` names other columns than the usual ones, as `train_data_columns` does. Every function raises
`ValueError` for a record that is malformed.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxtrain.data.messages import (
    Message,
    from_json,
    read_messages,
    read_text,
    read_text_or_messages,
    read_tools,
    spells_messages,
)
from maxtrain.data.readers.shards import ArrowRecord, warn_once

__all__ = ["Completion", "Conversation", "find_prompt", "read_conversation", "read_pair", "read_prompt"]

Columns = dict[str, Any]
Turns = str | list[Message]  # Text that no template touches, or messages.

_WHOLE_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "problem", "query")
_ANSWERS = ("answer", "output", "response", "solution")  # A string in these is text, whatever it spells.
_REPLIES = ("completion", *_ANSWERS)
_INSTRUCTION_INPUTS = ("input", "context")
_SYSTEM_PROMPTS = ("system", "system_prompt")


class Conversation(NamedTuple):
    """Messages for a chat template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}  # The record's own extras for the template, such as `enable_thinking`.
    prompt_messages: int = 0  # So many are only context, even the assistant's among them.


class Completion(NamedTuple):
    """Text and its continuation, which no template touches."""

    prompt: str
    completion: str


def read_conversation(record: Mapping[str, Any], columns: Sequence[str] = ()) -> Conversation | Completion:
    """`columns` is one column of messages, or a prompt's and a reply's, or Alpaca's three."""
    found = _cleaned(record)
    names = _named(found, columns) or _conversation_columns(found)
    if len(names) == 1:
        return _conversation(found, [], read_messages(found[names[0]], names[0]))
    reply = _reply_in(found, names[-1], names[0])
    is_plain = (names[0], names[-1]) == ("prompt", "completion") and isinstance(reply, str)
    return _joined(found, _prompt_in(found, names[:-1], is_plain), reply)


def read_pair(
    record: Mapping[str, Any], columns: Sequence[str] = ()
) -> tuple[Conversation | Completion, Conversation | Completion]:
    """The chosen side and the rejected one. `columns` names their two, perhaps after the prompt's."""
    found = _cleaned(record)
    names = _named(found, columns or ("chosen", "rejected"))
    chosen, rejected = (read_text_or_messages(found[name], name) for name in names[-2:])
    if type(chosen) is not type(rejected):
        raise ValueError(f"{names[-2]} and {names[-1]} must both be text, or both be lists of messages")

    prompt_names = names[:-2] or _prompt_columns(found, (*_PROMPTS, *_WHOLE_CONVERSATIONS, "input"))
    is_plain = isinstance(chosen, str) and not set(prompt_names) & set(_PROMPTS[1:])
    prompt = _prompt_in(found, prompt_names, is_plain) if prompt_names else None
    if prompt is None or _repeats(prompt, chosen):
        if isinstance(prompt, list) and isinstance(chosen, list) and isinstance(rejected, list):
            chosen, rejected = _with_opening(prompt, chosen), _with_opening(prompt, rejected)
        shared = _shared_length(chosen, rejected)
        if prompt is None and not shared:
            raise ValueError(
                f"the columns {sorted(found)} hold no prompt, and {names[-2]} and {names[-1]} begin with "
                "nothing in common; name all three with train_data_columns or eval_data_columns"
            )
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    return _joined(found, prompt, chosen), _joined(found, prompt, rejected)


def read_prompt(record: Mapping[str, Any], columns: Sequence[str] = ()) -> Conversation | str:
    """What the model is to answer: the record's conversation without its last reply, if it ends in one.

    Text under `prompt` stays text, and the caller decides whether a template wraps it.
    """
    found = _cleaned(record)
    names = _named(found, columns[:1]) or _prompt_columns(found, (*_WHOLE_CONVERSATIONS, *_PROMPTS))
    if not names:
        raise ValueError(
            f"there is no column {_either((*_WHOLE_CONVERSATIONS[:2], *_PROMPTS))}, only {sorted(found)}"
        )
    if names[0] == "prompt":  # It is whole, and other columns may be meant for a reward.
        names = names[:1]
    prompt = _prompt_in(found, names, is_plain=names == ["prompt"])
    if isinstance(prompt, str):
        return prompt
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    if not prompt:
        raise ValueError(f"{names[0]} holds nothing for the assistant to answer")
    return _conversation(found, prompt, [])


def find_prompt(record: Mapping[str, Any], columns: Sequence[str] = ()) -> tuple[Columns, bool]:
    """For a record that `read_prompt` takes: all its columns, and whether its prompt is given as messages."""
    found = _cleaned(record)
    name = (_named(found, columns[:1]) or _prompt_columns(found, (*_WHOLE_CONVERSATIONS, *_PROMPTS)))[0]
    return found, name in _WHOLE_CONVERSATIONS or isinstance(read_text_or_messages(found[name], name), list)


def _cleaned(record: Mapping[str, Any]) -> Columns:
    """TFRecord stores text as bytes, Arrow fills absent fields with null, and spreadsheets have capitals."""
    found = {}
    for name, value in record.items():
        if isinstance(record, ArrowRecord):
            value = _without_nulls(value)
        found[name] = _decoded(value)
    usual = (*_WHOLE_CONVERSATIONS, *_PROMPTS, *_REPLIES, *_INSTRUCTION_INPUTS, *_SYSTEM_PROMPTS)
    in_capitals = {name.lower(): value for name, value in found.items() if name.lower() not in found}
    return found | {name: in_capitals[name] for name in (*usual, "chosen", "rejected") if name in in_capitals}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _decoded(value: Any) -> Any:
    """Bytes that are no UTF-8 stay, and are refused only in a column that is read."""
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def _named(found: Columns, columns: Sequence[str]) -> list[str]:
    for name in columns:
        if name not in found:
            raise ValueError(
                f"there is no column {name!r}, only {sorted(found)}; "
                "name the right ones with train_data_columns or eval_data_columns"
            )
    return list(columns)


def _first_of(found: Columns, names: Sequence[str]) -> list[str]:
    """The first of these columns that holds anything, as a list that is empty if none does."""
    return [name for name in names if found.get(name) not in (None, "", [])][:1]


def _prompt_columns(found: Columns, candidates: Sequence[str]) -> list[str]:
    names = _first_of(found, candidates) or [name for name in candidates[:1] if found.get(name) == ""]
    if names and names[0] not in _WHOLE_CONVERSATIONS:
        names += _input_columns(found, names[0])
    return names


def _input_columns(found: Columns, prompt_name: str) -> list[str]:
    """The columns whose text is joined to the prompt's."""
    prompt = found[prompt_name]
    is_text = isinstance(prompt, str) and not spells_messages(prompt)
    names = []
    for name in _INSTRUCTION_INPUTS:
        if name == prompt_name or not _first_of(found, [name]):
            continue
        if prompt_name == "instruction":
            names.append(name)
        elif not is_text or not isinstance(found[name], str):
            warn_once(f"The column {name} is not read: it is joined to {prompt_name} only if both are text.")
        elif found[name] not in prompt:  # Some sets give the finished prompt beside its parts.
            names.append(name)
    return names


def _conversation_columns(found: Columns) -> list[str]:
    if whole := _first_of(found, _WHOLE_CONVERSATIONS):
        return whole
    prompt = _prompt_columns(found, (*_PROMPTS, "input"))
    reply = _first_of(found, _REPLIES) or [name for name in _REPLIES if name in found][:1]
    if prompt and reply:
        return [*prompt, *reply]
    if empty := [name for name in (*_WHOLE_CONVERSATIONS, *_PROMPTS) if name in found and not prompt]:
        raise ValueError(f"{empty[0]} is empty")
    raise ValueError(
        f"the columns {sorted(found)} hold no conversation. Expected messages, conversations, prompt and "
        "completion, question and answer, or instruction and output. train_data_columns names others, "
        "and use_sft=false reads plain text or token ids"
    )


def _prompt_in(found: Columns, names: Sequence[str], is_plain: bool) -> Turns:
    """Text becomes the user's message, unless it `is_plain`. A second column is an instruction's input."""
    first, *others = names
    if first in _WHOLE_CONVERSATIONS:
        return read_messages(found[first], first)
    prompt = read_text_or_messages(found[first], first)
    if not isinstance(prompt, str):
        return prompt
    parts = [prompt, *(read_text(found[name], name) for name in others if found[name] is not None)]
    text = "\n\n".join(part for part in parts if part)
    if is_plain and not _first_of(found, (*_SYSTEM_PROMPTS, "tools")):
        return text
    return [*_history(found), {"role": "user", "content": text}]


def _reply_in(found: Columns, name: str, prompt_name: str) -> Turns:
    """After a prompt of text, a string that spells a dialogue is what the model is to write."""
    value = found[name]
    if isinstance(value, str) and name in _ANSWERS:
        return value
    reply = read_text_or_messages(value, name)
    if isinstance(value, str) and isinstance(reply, list) and reply[0]["role"] != "assistant":
        prompt = read_text_or_messages(found[prompt_name], prompt_name)
        return value if isinstance(prompt, str) else reply
    return reply


def _history(found: Columns) -> list[Message]:
    """Alpaca's earlier rounds, each a question and its answer."""
    rounds = from_json(found.get("history") or [], "history") if "instruction" in found else []
    if not isinstance(rounds, list) or not all(isinstance(one, list) and len(one) == 2 for one in rounds):
        raise ValueError(f"history must be a list of [question, answer], not {rounds!r:.60}")
    messages = []
    for question, answer in rounds:
        messages.append({"role": "user", "content": read_text(question, "history")})
        messages.append({"role": "assistant", "content": read_text(answer, "history")})
    return messages


def _repeats(prompt: Turns, side: Turns) -> bool:
    """Whether a side is a whole conversation, as in the sets that also give its question in a column."""
    if isinstance(prompt, str) or isinstance(side, str):
        return False
    return side[0]["role"] in ("system", "user") and prompt[-1]["role"] != "assistant"


def _with_opening(prompt: list[Message], side: list[Message]) -> list[Message]:
    """A side that repeats the prompt, with the prompt's first messages if it leaves those out."""
    for start in range(len(prompt)):
        if prompt[start:] == side[: len(prompt) - start]:
            return [*prompt[:start], *side]
    if prompt[0]["role"] == "system" and side[0]["role"] != "system":
        return [prompt[0], *side]
    return side


def _shared_length(chosen: Turns, rejected: Turns) -> int:
    """The length of the prompt with which both sides begin."""
    sides: list[Any] = [chosen, rejected]
    if isinstance(chosen, str):
        shared = os.path.commonprefix(sides)  # noqa: RUF071 (not paths)
        return len(shared.removesuffix(" "))  # A space belongs to the word after it.
    most = min(map(len, sides)) - 1
    return next((index for index in range(most) if chosen[index] != rejected[index]), most)


def _joined(found: Columns, prompt: Turns, reply: Turns) -> Conversation | Completion:
    if isinstance(prompt, str):
        assert isinstance(reply, str)
        return Completion(prompt, reply)
    if isinstance(reply, str):
        reply = [{"role": "assistant", "content": reply}]
    return _conversation(found, prompt, reply)


def _conversation(found: Columns, prompt: list[Message], rest: list[Message]) -> Conversation:
    has_system_message = any(message["role"] == "system" for message in (*prompt, *rest))
    if not has_system_message:
        for name in _first_of(found, _SYSTEM_PROMPTS):
            prompt = [{"role": "system", "content": read_text(found[name], name)}, *prompt]
    variables = from_json(found.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise ValueError(f"chat_template_kwargs must be a JSON object, not {variables!r:.60}")
    return Conversation([*prompt, *rest], read_tools(found.get("tools")), variables, len(prompt))


def _either(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
