"""Formats whose records are conversations, and the one that supervised fine-tuning reads."""

import abc
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from maxtrain.api import Config, Format
from maxtrain.data import replies
from maxtrain.data.best_fit import BestFitPacker
from maxtrain.data.formats import PackedFormat, TextFormat, in_vocabulary
from maxtrain.data.packing import LOSS_WEIGHTS, PackingOptions, RowMaker
from maxtrain.data.readers import builtin_chat
from maxtrain.data.readers.shards import warn_once
from maxtrain.data.shapes import Completion, Conversation, read_conversation
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.data.tokenizers.chat import ChatTemplate
from maxtrain.data.tokenizers.chat_choice import PLAIN_TEMPLATE, ChatSettings, choose_for_training

__all__ = ["ChatFormat", "TemplateFormat", "language_format"]

_UNNAMED_COLUMNS = ("text",)  # The default of `train_data_columns`, which is meant for plain text.


class Fitted(NamedTuple):
    """A sequence that fits a row."""

    ids: np.ndarray  # One that is no target is held as `~id`. Empty if none is a target.
    is_cut: bool  # Whether it lost tokens that a longer row would have had a use for.


def fit(ids: np.ndarray, is_target: np.ndarray, length: int) -> Fitted:
    """Keeps what gives a row's `length` targets, and nothing after the last of them that is trained."""
    targets = np.flatnonzero(is_target[1:]) + 1  # Nothing predicts the first token.
    kept = targets[targets <= length]
    stop = kept[-1] + 1 if kept.size else 0
    return Fitted(np.where(is_target, ids, ~ids)[:stop], is_cut=kept.size < targets.size)


class TemplateFormat(Format):
    """A format that writes its records through the run's chat template.

    Its `encode` has `tokenizer`, `template`, and in `named_columns` those that the keys name, if any.
    """

    needs_tokenizer = True
    template: ChatTemplate

    def __init__(self, config: Config) -> None:
        self._chat_settings = ChatSettings.of(config)
        self.named_columns = _named(config.train_data_columns)
        self._evaluation_columns = _named(config.eval_data_columns or config.train_data_columns)

    def prepare_tokenizer(self, tokenizer: Tokenizer) -> None:
        choose_for_training(self._chat_settings, tokenizer)

    def with_tokenizer(self, tokenizer: Tokenizer) -> Self:
        other = super().with_tokenizer(tokenizer)
        other.template = ChatTemplate(tokenizer)
        return other

    def for_evaluation(self) -> Self:
        other = copy.copy(self)
        other.named_columns = self._evaluation_columns
        return other


class ReplyFormat(TemplateFormat):
    """A format whose records hold the replies to train on. A run starts with a survey of them."""

    unit: str  # What its records are called in messages.

    def tokenize(self, found: Conversation | Completion) -> replies.Tokens:
        """All of its ids, and which of them are a reply's. Raises `ValueError`."""
        encoding = self._chat_settings.encoding
        if isinstance(found, Completion):
            tokens = replies.encode_completion(self.tokenizer, found, encoding.add_bos, encoding.add_eos)
        else:
            if self.tokenizer.chat_template == PLAIN_TEMPLATE:
                warn_once(
                    "The tokenizer came with no chat template, so a plain one is used, and stored with the "
                    "run. chat_template_path names another."
                )
            tokens = replies.encode_conversation(self.template, found)
        limit = min(encoding.vocab_size, self.id_limit or encoding.vocab_size)
        return tokens._replace(ids=in_vocabulary(tokens.ids, limit))

    @abc.abstractmethod
    def sequences_in(self, encoded: Any) -> Mapping[str, Fitted]:
        """The sequences in what `encode` gave, by name, for the survey."""


class ChatFormat(ReplyFormat, PackedFormat):
    """Conversations, packed whole. Beside the fields of text, `loss_weights` is 1 at each trained target.

    A subclass may override `encode`, and give this one a record of a shape that it knows.
    """

    name = "chat"
    unit = "conversations"

    def __init__(self, config: Config) -> None:
        ReplyFormat.__init__(self, config)
        PackedFormat.__init__(self, config)
        self.fields = {**self.fields, LOSS_WEIGHTS: self.fields["targets"]}
        self._trains_replies_only = config.sft_train_on_completion_only

    def encode(self, record: Mapping[str, Any]) -> Any:
        """The conversation as it is packed. It is left out then, if it has no target."""
        ids, is_reply = self.tokenize(read_conversation(record, self.named_columns))
        is_target = is_reply if self._trains_replies_only else np.ones_like(is_reply)
        return fit(ids, is_target, self._length)

    def to_document(self, encoded: Any, record: Mapping[str, Any], vocab_size: int) -> Fitted:
        if not isinstance(encoded, Fitted):
            origin = f"{type(self).__name__}.encode"
            raise ValueError(f"{origin} must give what ChatFormat.encode gives, not {encoded!r:.60}")
        return encoded

    def row_maker(self, documents: Iterator[tuple[Any, Fitted]], options: PackingOptions) -> RowMaker:
        trained = ((place, fitted.ids) for place, fitted in documents if fitted.ids.size)
        return BestFitPacker(trained, options.epoch_of, length=self._length, max_segments=self._max_segments)

    def sequences_in(self, encoded: Any) -> Mapping[str, Fitted]:
        return {"conversation": encoded} if isinstance(encoded, Fitted) else {}

    def built_in_records(self, held_out: bool) -> Sequence[Mapping[str, Any]]:
        return builtin_chat.conversations(held_out)


def language_format(config: Config) -> PackedFormat:
    """What a language model's objective reads: conversations under `use_sft`, and else plain text."""
    return ChatFormat(config) if config.use_sft else TextFormat(config)


def _named(columns: Sequence[str]) -> tuple[str, ...]:
    return () if tuple(columns) == _UNNAMED_COLUMNS else tuple(columns)
