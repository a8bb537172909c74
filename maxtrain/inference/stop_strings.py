"""Tells when a reply has reached one of some strings."""

from collections.abc import Sequence

from maxtrain.data.tokenizers import Tokenizer


class StopStrings:
    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]):
        self._tokenizer = tokenizer
        self._strings = strings
        # A token has at least a byte. One more gives a first word its leading space.
        self._tail_tokens = 1 + max((len(string.encode()) for string in strings), default=0)
        # Decoded text leaves special tokens out. It may lose a leading space too, but not a second one.
        spellings = [tokenizer.encode(string) for string in strings]
        self.special_ids = {ids[0] for ids in spellings if len(ids) == 1 and not tokenizer.decode(2 * ids)}

    def __call__(self, tokens: list[int]) -> bool:
        """Whether the last of a reply's tokens completes a string."""
        tail = self._tokenizer.decode(tokens[-self._tail_tokens :])
        return tokens[-1] in self.special_ids or any(string in tail for string in self._strings)
