"""Trains a SentencePiece model for a run that names no tokenizer."""

import collections
import io
from collections.abc import Iterator, Sequence

from maxtrain.data.order import Cursor, Stream
from maxtrain.data.sources import Source
from maxtrain.data.tokenizer_kinds import SentencePieceTokenizer, Tokenizer
from maxtrain.errors import DataError

_FIXED_PIECES = 3 + 256  # UNK, BOS, EOS and the bytes.
_MIN_VOCAB_SIZE = _FIXED_PIECES + 4
_CHARACTERS_PER_PIECE = 300
_MAX_SAMPLE_CHARACTERS = 16 << 20
_SENTENCE_CHARACTERS = 4096


def train_tokenizer(sources: Sequence[Source], vocab_size: int) -> Tokenizer:
    """BPE of at most `vocab_size` pieces, which keeps whitespace and spells unknown characters in bytes."""
    import sentencepiece

    if vocab_size < _MIN_VOCAB_SIZE:
        raise DataError(
            f"Training a tokenizer needs a vocab_size of at least {_MIN_VOCAB_SIZE}, not {vocab_size}"
        )
    size = min(vocab_size * _CHARACTERS_PER_PIECE, _MAX_SAMPLE_CHARACTERS) // len(sources)
    sample = [sentence for source in sources for sentence in _sample(source, size)]
    # Each character in the sample takes a piece, so the rare ones become tabs, which the trainer skips.
    characters = collections.Counter("".join(sample)).most_common()
    rare = {ord(character): "\t" for character, _ in characters[(vocab_size - _FIXED_PIECES) // 2 :]}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b", *(sentence.translate(rare) for sentence in sample)]),  # Never empty.
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentence_length=4 * _SENTENCE_CHARACTERS,
        num_threads=1,  # The model records it, and must be the same on every host.
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def _sample(source: Source, size: int) -> Iterator[str]:
    for _, document in Stream(0, 1, seed=0).read(source, Cursor(), epochs=1):
        if isinstance(document, str):
            for start in range(0, min(len(document), size), _SENTENCE_CHARACTERS):
                yield document[start : start + _SENTENCE_CHARACTERS]
        if (size := size - len(document)) <= 0:
            return
