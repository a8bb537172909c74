"""Hugging Face's `tokenizer.json`: loading it, and describing other tokenizers in it.

Descriptions are built as plain JSON, which outlasts the library's Python classes.
"""

import base64
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_SPACE = "\u2581"  # How SentencePiece writes a space.


def load(content: bytes, settings: Mapping[str, Any]) -> tuple[Any, Callable[..., list[Any]]]:
    """The library's tokenizer, set never to pad or truncate, and its function that encodes a batch."""
    import tokenizers

    backend: Any = tokenizers.Tokenizer.from_str(content.decode())
    split = settings.get("split_special_tokens", False)
    if hasattr(backend, "compile"):  # From tokenizers 1.0 on.
        backend.padding = backend.truncation = None
        compiled = backend.compile()
        return compiled, functools.partial(compiled.encode_batch, encode_special_tokens=split)
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = split
    return backend, backend.encode_batch_fast


def dump(description: dict[str, Any], before: Mapping[str, int], after: Mapping[str, int]) -> bytes:
    """The file for a description, with the special tokens that go before and after each text."""

    def template(sequence: str) -> list[dict[str, Any]]:
        parts = [
            *(("SpecialToken", t) for t in before),
            ("Sequence", sequence),
            *(("SpecialToken", t) for t in after),
        ]
        return [{kind: {"id": name, "type_id": 0}} for kind, name in parts]

    processor = {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {
            t: {"id": t, "ids": [index], "tokens": [t]} for t, index in {**before, **after}.items()
        },
    }
    return json.dumps({"version": "1.0", **description, "post_processor": processor}).encode()


def from_sentencepiece(model: bytes) -> dict[str, Any]:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(model)
    trainer, spec, kinds = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
    if trainer.model_type == trainer.UNIGRAM:
        # Special and byte pieces score 0, which would make them the likeliest reading of their spelling.
        spelt = (kinds.NORMAL, kinds.USER_DEFINED)
        scores = [[piece.piece, piece.score if piece.type in spelt else -1e4] for piece in proto.pieces]
        core = {"type": "Unigram", "vocab": scores, "unk_id": trainer.unk_id}
    else:
        vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
        ranked = [p.piece for p in sorted(proto.pieces, key=lambda p: -p.score) if p.type == kinds.NORMAL]
        core = _bpe(vocabulary, ranked) | {"unk_token": trainer.unk_piece, "fuse_unk": True}

    normalizers: list[dict[str, Any]] = []
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if charsmap := spec.precompiled_charsmap:
        normalizers.append(
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
        )
    if spec.remove_extra_whitespaces:
        normalizers.append(_replace(r"\A +| +\z| +(?= )", "", "Regex"))
    if spec.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    added = {kinds.CONTROL: True, kinds.UNKNOWN: True, kinds.USER_DEFINED: False}
    return {
        "added_tokens": [
            _added(i, p.piece, added[p.type]) for i, p in enumerate(proto.pieces) if p.type in added
        ],
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, _replace(" ", _SPACE)]},
        "model": core | {"byte_fallback": trainer.byte_fallback},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def from_ranks(ranks: Mapping[bytes, int], pattern: str, special: Sequence[str]) -> dict[str, Any]:
    """Byte-level BPE, as tiktoken defines it. The special tokens follow the ranked ones."""
    # Byte-level vocabularies spell each byte that does not print as a character from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    spelling = {byte: 256 + index for index, byte in enumerate(hidden)}
    vocabulary = {token.decode("latin-1").translate(spelling): rank for token, rank in ranks.items()}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {
        "added_tokens": [_added(index, token, True) for index, token in enumerate(special, len(ranks))],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "model": _bpe(vocabulary, sorted(vocabulary, key=vocabulary.__getitem__)) | {"ignore_merges": True},
        "decoder": byte_level,
    }


def _bpe(vocabulary: Mapping[str, int], ranked: Iterable[str]) -> dict[str, Any]:
    """Both libraries join any two tokens that spell a third; here each such pair has to be listed."""
    pairs = ((token[:cut], token[cut:]) for token in ranked for cut in range(1, len(token)))
    merges = [[left, right] for left, right in pairs if left in vocabulary and right in vocabulary]
    return {"type": "BPE", "vocab": vocabulary, "merges": merges}


def _added(index: int, token: str, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": token, "special": special, **flags}


def _replace(old: str, new: str, kind: str = "String") -> dict[str, Any]:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}
