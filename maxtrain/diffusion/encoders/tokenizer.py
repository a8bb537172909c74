"""The tokenizer of one of a pipeline's text encoders, as transformers would load and call it."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from maxtrain.data.tokenizers import resolving
from maxtrain.data.tokenizers.huggingface import HuggingFaceTokenizer
from maxtrain.diffusion.encoders.part import Part
from maxtrain.diffusion.encoders.prompts import CutNotice
from maxtrain.errors import CheckpointError, ConfigError

_SETTINGS = "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "merges.txt", "spiece.model")


@dataclass(frozen=True)
class TokenizerFiles:
    part: Part
    usual_class: str  # in transformers, for files that name none

    def vocabularies(self) -> dict[str, bytes]:
        if found := self.part.read_files(_VOCABULARIES):
            return found
        raise CheckpointError(f"{self.part} holds no tokenizer: none of {', '.join(_VOCABULARIES)}.")

    def settings(self) -> dict[str, Any]:
        """Those that decide how a prompt is cut and padded."""
        stored = self.part.read_json(_SETTINGS)
        defaults = {"model_max_length": None, "padding_side": "right", "truncation_side": "right"}
        return {name: stored.get(name, default) for name, default in defaults.items()}

    def load(self) -> HuggingFaceTokenizer:
        files = self.vocabularies() | self.part.read_files(resolving.SETTINGS)
        settings = {"tokenizer_class": self.usual_class} | self.part.read_json(_SETTINGS)
        files[_SETTINGS] = json.dumps(settings).encode()
        try:
            return HuggingFaceTokenizer(resolving.resolve(files), is_resolved=True)
        except resolving.NeedsCode:
            raise CheckpointError(
                f"{self.part} needs the code that auto_map names, which is never run."
            ) from None
        except ValueError as error:
            raise CheckpointError(f"{self.part} is not a usable tokenizer: {error}.") from None


class PromptTokenizer:
    def __init__(self, files: TokenizerFiles, vocab_size: int, cut_notice: CutNotice):
        self._part = files.part
        self._tokenizer = files.load()
        self._settings = files.settings()
        self._vocab_size = vocab_size
        self._cut_notice = cut_notice
        if self._tokenizer.pad_id is None:
            raise CheckpointError(f"{self._part} has no padding token. Name a pad_token in its {_SETTINGS}.")

    def own_length(self, most: int) -> int:
        """The length that its files ask for, where they ask for a possible one."""
        length = self._settings["model_max_length"]
        return length if isinstance(length, int) and 0 < length < most else most

    def __call__(
        self, prompt: str, length: int
    ) -> tuple[Int[np.ndarray, " length"], Bool[np.ndarray, " length"]]:
        """The ids, cut or padded, and which of them are not padding. A cut keeps BOS and EOS."""
        before, after = self._tokenizer.marks(None, None)
        marks = len(before) + len(after)
        if length < marks:
            raise ConfigError(f"max_sequence_length={length} must be at least {marks} for {self._part}.")
        words = self._tokenizer.encode(prompt.encode(errors="replace").decode())
        self._cut_notice.check(prompt, len(words) + marks, length)
        kept = min(len(words), length - marks)
        start = len(words) - kept if self._settings["truncation_side"] == "left" else 0
        ids = np.array([*before, *words[start : start + kept], *after], np.int32)

        spare = length - len(ids)
        padding = (spare, 0) if self._settings["padding_side"] == "left" else (0, spare)
        padded = np.pad(ids, padding, constant_values=self._tokenizer.pad_id or 0)
        if padded.max() >= self._vocab_size:
            raise CheckpointError(
                f"{self._part} gives the id {padded.max()} for {prompt!r}, but its text encoder has "
                f"vocab_size={self._vocab_size}. They are not of one model."
            )
        return padded, np.pad(np.ones(len(ids), bool), padding)
