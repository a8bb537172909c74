"""Replies as text: while they grow, and in the results."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from maxtrain.data.tokenizers import Tokenizer
from maxtrain.inference.prompts import Prompt, as_text
from maxtrain.inference.scheduler import Request


def new_text(tokenizer: Tokenizer, prompt: Sequence[int], new: Sequence[int]) -> str:
    """Decoded with the prompt, since alone a first word would lose its leading space."""
    whole = tokenizer.decode([*prompt, *new])
    shared = os.path.commonprefix([tokenizer.decode(prompt), whole])  # noqa: RUF071 (not paths)
    return whole[len(shared) :]


class Transcript:
    """Follows requests that finish in any order, and reports them in their own.

    `show` gets each prompt and then its reply as it grows, with `separator` after a prompt of text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        requests: Sequence[Request],
        show: Callable[[str], None] | None = None,
        separator: str = "",
    ):
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._requests = requests
        self._show = show
        self._separator = separator
        self._reported = 0  # requests that have been shown whole
        self._shown = 0  # characters of the next one

    def update(self) -> None:
        """Call it whenever a request may have gained a token."""
        if self._show is None:
            return
        for index in range(self._reported, len(self._requests)):
            prompt = self._prompts[index]
            request = self._requests[index]
            if not request.finish_reason:
                if request.tokens:
                    # A character that is still arriving decodes as U+FFFD, and has to wait.
                    self._show_up_to(prompt, self._text(request).rstrip("\ufffd"))
                return
            self._show_up_to(prompt, self._text(request) + "\n")
            self._shown = 0
            self._reported += 1

    def results(self) -> dict[str, Any]:
        """`completions`, in the prompts' order. Any other prompt is in `unfinished`, with its index."""
        completions = []
        unfinished = []
        for index, (prompt, request) in enumerate(zip(self._prompts, self._requests, strict=True)):
            given = prompt if isinstance(prompt, str) else prompt.messages
            entry = {"prompt": given, "text": self._text(request), "tokens": request.tokens}
            if request.finish_reason:
                completions.append(entry | {"finish_reason": request.finish_reason})
            else:
                unfinished.append({"index": index} | entry)
        if unfinished:
            return {"completions": completions, "unfinished": unfinished}
        return {"completions": completions}

    def _text(self, request: Request) -> str:
        tokens = request.tokens[:-1] if request.finish_reason == "stop" else request.tokens
        return new_text(self._tokenizer, request.prompt, tokens)

    def _show_up_to(self, prompt: Prompt, reply: str) -> None:
        assert self._show is not None
        separator = self._separator if isinstance(prompt, str) else ""
        ready = f"\n{as_text(prompt)}{separator}{reply}"
        self._show(ready[self._shown :])
        self._shown = max(self._shown, len(ready))
