"""Tokenizes a conversation, and finds its replies: each from its first token through its end-of-turn token.

The text is rendered and tokenized whole, since pieces would merge differently. To find a reply, the
conversation is rendered again with a marker in its place. Searching for the reply's own text would fail
where a template trims it, and rendering growing prefixes where it writes the last turn differently.
"""

import bisect
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtrain.data.messages import REASONING_FIELDS, Message
from maxtrain.data.readers.shards import warn_once
from maxtrain.data.shapes import Completion, Conversation
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.data.tokenizers.chat import ChatTemplate, TemplateError
from maxtrain.data.tokenizers.kinds import as_ids

_MARKER = "MaxtrainMarker7c1e"
_CALL_MARKER = "MaxtrainCall7c1e"


class Tokens(NamedTuple):
    """One sequence."""

    ids: np.ndarray
    is_reply: np.ndarray


def encode_completion(
    tokenizer: Tokenizer, text: Completion, add_bos: bool | None, add_eos: bool | None
) -> Tokens:
    """The two texts joined. A token that straddles them belongs to the completion."""
    whole = text.prompt + text.completion
    whole.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    ids, _, ends = tokenizer.encode_rendered(whole)
    first = bisect.bisect_right(ends, len(text.prompt))
    before, after = tokenizer.marks(add_bos, add_eos is not False)
    if ids[: len(before)] != before:
        ids = [*before, *ids]
        first += len(before)
    if ids[first:][-len(after) :] != after:
        ids = [*ids, *after]
    return Tokens(np.array(ids, np.int32), np.arange(len(ids)) >= first)


def encode_conversation(template: ChatTemplate, conversation: Conversation) -> Tokens:
    """Raises `ValueError` if the template refuses the conversation, or hides where a reply is."""
    return _ReplyFinder(template, conversation).tokens()


class _ReplyFinder:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._conversation = conversation
        self._messages = conversation.messages
        self._text, self._blocks = template.render(self._messages, conversation.tools, conversation.variables)
        self._ids, self._starts, self._ends = template.tokenizer.encode_rendered(self._text)

    def tokens(self) -> Tokens:
        replies = []
        for index in range(self._conversation.prompt_messages, len(self._messages)):
            message = self._messages[index]
            if message["role"] == "assistant" and message.get("weight") != 0:
                replies.append(self._find_reply(index))

        ids = self._ids
        if any(reply.stop > len(ids) for reply in replies):
            ids = [*ids, *as_ids(self._template.turn_ends.last)]
        is_reply = np.zeros(len(ids), bool)
        for reply in replies:
            is_reply[reply.start : reply.stop] = True
        return Tokens(np.array(ids, np.int32), is_reply)

    def _find_reply(self, index: int) -> range:
        """Its tokens. They reach one past the text's if the template leaves the last reply open."""
        written, starts_with_content = self._find_written(index)
        prompt_end = self._prompt_end(index)
        if written is None:
            if prompt_end is None:
                raise self._hidden(index)
            written = range(prompt_end, prompt_end)
        # The model must itself write what follows the generation prompt, such as a reasoning block.
        follows_prompt = prompt_end is not None and prompt_end <= written.start
        start = prompt_end if prompt_end is not None and follows_prompt else written.start

        if self._blocks:
            blocks = [block for block in self._blocks if block[0] <= written.stop and block[1] >= start]
            if not blocks:
                return range(0)  # The template's author leaves this reply out.
            start = max(start, blocks[0][0]) if follows_prompt else blocks[0][0]
        elif not follows_prompt and not starts_with_content:
            raise self._hidden(index)
        return range(bisect.bisect_right(self._ends, start), self._turn_end(index, written.stop))

    def _find_written(self, index: int) -> tuple[range | None, bool]:
        """The characters from the reply's text through its last call's arguments, and whether it has text."""
        marked = self._render_with(index, _marked(self._messages[index]))
        places = [(marked.find(mark), marked.rfind(mark) + len(mark)) for mark in (_MARKER, _CALL_MARKER)]
        found = [(first, last) for first, last in places if first >= 0]
        if not found:
            return None, False
        before = marked[: min(first for first, _ in found)]
        after = marked[max(last for _, last in found) :]
        start = _shared_length(self._text, before)
        stop = len(self._text) - _shared_length(self._text[start:][::-1], after[::-1])
        return range(start, stop), _MARKER in marked

    def _prompt_end(self, index: int) -> int | None:
        """Where the earlier messages and the generation prompt end, if the text starts with them."""
        try:
            prompt = self._render(self._messages[:index], add_generation_prompt=True)
        except TemplateError:  # Some take no conversation that is empty, or that ends in a reply.
            return None
        return len(prompt) if self._text.startswith(prompt) else None

    def _turn_end(self, index: int, written_end: int) -> int:
        """The token after the first end-of-turn token that follows the reply, before the next message."""
        turn_ends = self._template.turn_ends
        following = bisect.bisect_right(self._ends, written_end)
        later = range(following, len(self._ids))
        end = next((token for token in later if self._ids[token] in turn_ends.ids), None)
        if end is not None and not self._text[written_end : self._starts[end]].strip():
            return end + 1
        if index == len(self._messages) - 1:
            if end is not None:
                return end + 1
            warn_once("The chat template ends its last reply with no special token, so one is appended.")
            return len(self._ids) + (turn_ends.last is not None)

        next_start = self._content_start(index + 1)
        if end is not None and self._starts[end] < next_start:
            return end + 1
        # With no end-of-turn token, a reply ends with its tag, or else with its own text.
        block_ends = [stop for start, stop in self._blocks if start <= written_end <= stop]
        return bisect.bisect_left(self._starts, max(block_ends, default=written_end))

    def _content_start(self, index: int) -> int:
        """Where a message's content starts; the text's end if the template leaves it out."""
        marked = self._render_with(index, self._messages[index] | {"content": _MARKER})
        return _shared_length(self._text, marked)

    def _render_with(self, index: int, message: Message) -> str:
        return self._render([*self._messages[:index], message, *self._messages[index + 1 :]])

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        _, tools, variables, _ = self._conversation
        return self._template.render(
            messages, tools, variables, add_generation_prompt=add_generation_prompt
        ).text

    def _hidden(self, index: int) -> ValueError:
        return ValueError(
            f"cannot tell where the reply in message {index + 1} starts: the chat template leaves out its "
            "content, and the text does not start with the generation prompt. "
            "Give a template that has {% generation %} tags with chat_template_path"
        )


def _marked(message: Message) -> Message:
    """The reply with markers for its reasoning, its content and its last call's arguments."""
    reasoning = {name: _MARKER for name in REASONING_FIELDS if message.get(name)}
    marked = message | reasoning
    if message["content"] or not (reasoning and "tool_calls" in message):  # gpt-oss refuses all three.
        marked["content"] = _MARKER
    if "tool_calls" in message:
        *earlier, last = message["tool_calls"]
        function = last["function"] | {"arguments": {"key": _CALL_MARKER}}
        marked["tool_calls"] = [*earlier, last | {"function": function}]
    return marked


def _shared_length(one: str, other: str) -> int:
    if one.startswith(other):  # The usual case, and far quicker to test.
        return len(other)
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (not paths)
