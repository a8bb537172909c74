"""Tokenizers of four kinds behind one interface. Their libraries are imported when first needed."""

import abc
import base64
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from maxtrain.data import tokenizer_json

# The file that each kind is kept in. A folder with several is read as the first.
FILES = {
    "huggingface": "tokenizer.json",
    "sentencepiece": "tokenizer.model",
    "tiktoken": "tokenizer.model",
    "bytes": "tokenizer.bytes",
}
COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
)
_USUAL_TOKENS = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
}

_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_NAMED = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id "
    "reserved_special_token_2 start_header_id end_header_id eom_id eot_id python_tag"
)
_LLAMA3_SPECIAL = [f"<|{name}|>" for name in _LLAMA3_NAMED.split()]
_LLAMA3_SPECIAL += [f"<|reserved_special_token_{number}|>" for number in range(3, 248)]


class Tokenizer(abc.ABC):
    """Text to ids and back. `adds_bos` and `adds_eos` are its own rule, which `encode` does not apply."""

    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    stop_ids: frozenset[int]
    special_tokens: dict[str, str]
    adds_bos: bool
    adds_eos: bool
    chat_template: str | None = None
    _files: Mapping[str, bytes]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    @abc.abstractmethod
    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encodes on all cores where the library can."""

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens, and ids past the vocabulary, with which models pad theirs."""
        return self._decode([int(token) for token in ids if 0 <= token < self.vocab_size])

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def save(self, folder: epath.PathLike) -> None:
        """Writes the files from which `load_tokenizer(folder)` gives this tokenizer back."""
        _write(folder, self._files)

    @abc.abstractmethod
    def export(self, folder: epath.PathLike) -> None:
        """Writes the files from which transformers' `AutoTokenizer` gives the same ids."""


class _Convertible(Tokenizer):
    """A kind that transformers does not read, and that reads the spelling of a special token as text."""

    def __init__(self, file: str, model: bytes, vocab_size: int, **ends: tuple[str, int]) -> None:
        self._files, self.vocab_size = {file: model}, vocab_size
        self.special_tokens = {key: text for key, (text, _) in ends.items()}
        self.bos_id, self.eos_id = (ends[key][1] if key in ends else None for key in _USUAL_TOKENS)
        self.stop_ids = frozenset([] if self.eos_id is None else [self.eos_id])
        self.adds_bos, self.adds_eos, self._ends = self.bos_id is not None, False, ends

    @abc.abstractmethod
    def _describe(self) -> dict[str, Any]: ...

    def as_json(self, add_bos: bool, add_eos: bool) -> bytes:
        rule = zip(_USUAL_TOKENS, (add_bos, add_eos), strict=True)
        marks = (dict([self._ends[key]]) if add and key in self._ends else {} for key, add in rule)
        return tokenizer_json.dump(self._describe(), *marks)

    def export(self, folder: epath.PathLike) -> None:
        settings = _settings(**self.special_tokens, split_special_tokens=True)
        _write(folder, {"tokenizer.json": self.as_json(self.adds_bos, self.adds_eos), **settings})


class SentencePieceTokenizer(_Convertible):
    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id()}
        ends = {key: (processor.id_to_piece(token), token) for key, token in ids.items() if token >= 0}
        super().__init__(FILES["sentencepiece"], model, processor.vocab_size(), **ends)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode(texts, num_threads=min(len(texts), _cores()) or 1)

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def _describe(self) -> dict[str, Any]:
        return tokenizer_json.from_sentencepiece(self._processor.serialized_model_proto())


class TiktokenTokenizer(_Convertible):
    """Llama 3's file of ranked tokens, with Llama 3's pattern and special tokens, which the file lacks."""

    def __init__(self, model: bytes) -> None:
        import tiktoken

        words = model.split()
        self._ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
        count = len(self._ranks)
        if set(self._ranks.values()) != set(range(count)) or any(
            bytes([b]) not in self._ranks for b in range(256)
        ):
            raise ValueError("its ranks have gaps, or do not cover every byte")
        self._encoding = tiktoken.Encoding(
            "llama3", pat_str=_LLAMA3_PATTERN, mergeable_ranks=self._ranks, special_tokens={}
        )
        bos, eos = (_LLAMA3_SPECIAL[0], count), (_LLAMA3_SPECIAL[1], count + 1)
        super().__init__(FILES["tiktoken"], model, count + len(_LLAMA3_SPECIAL), bos_token=bos, eos_token=eos)
        self.stop_ids |= {count + _LLAMA3_SPECIAL.index(name) for name in ("<|eom_id|>", "<|eot_id|>")}

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._encoding.encode_ordinary_batch(texts, num_threads=_cores())

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode([token for token in ids if token < len(self._ranks)])

    def _describe(self) -> dict[str, Any]:
        return tokenizer_json.from_ranks(self._ranks, _LLAMA3_PATTERN, _LLAMA3_SPECIAL)


class ByteTokenizer(_Convertible):
    """The 256 bytes of UTF-8, then BOS and EOS."""

    def __init__(self) -> None:
        super().__init__(FILES["bytes"], b"bytes\n", 258, bos_token=("<s>", 256), eos_token=("</s>", 257))

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def _describe(self) -> dict[str, Any]:
        return tokenizer_json.from_ranks(
            {bytes([byte]): byte for byte in range(256)}, r"\s+", ["<s>", "</s>"]
        )


class HuggingFaceTokenizer(Tokenizer):
    """A `tokenizer.json`, with whichever of its companion files there are."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        settings, names, generation = (json.loads(files.get(name, b"{}")) for name in COMPANIONS[:3])
        self._backend, self._encode = tokenizer_json.load(files["tokenizer.json"], settings)
        vocabulary = self._backend.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1

        named = {key: value for key, value in (names | settings).items() if key.endswith("_token")}
        for key, usual in _USUAL_TOKENS.items():  # Only a special token decodes to nothing.
            special = (text for text in usual if text in vocabulary and not self._decode([vocabulary[text]]))
            named.setdefault(key, next(special, None))
        texts = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
        self.special_tokens = {key: text for key, text in texts.items() if isinstance(text, str)}
        self.bos_id, self.eos_id = (vocabulary.get(texts[key]) for key in _USUAL_TOKENS)
        stops = generation.get("eos_token_id")
        stops = [
            self.eos_id,
            vocabulary.get(texts.get("eot_token")),
            *(stops if isinstance(stops, list) else [stops]),
        ]
        self.stop_ids = frozenset(stop for stop in stops if stop is not None)

        marked = self._backend.encode("a").ids
        grew = len(marked) > len(self.encode("a"))
        self.adds_bos, self.adds_eos = grew and marked[0] == self.bos_id, grew and marked[-1] == self.eos_id

        template = files.get("chat_template.jinja", b"").decode() or settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.chat_template = template

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode(texts, add_special_tokens=False)]

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids)

    def export(self, folder: epath.PathLike) -> None:
        _write(folder, {**_settings(**self.special_tokens), **self._files})


def _settings(**settings: str | bool) -> dict[str, bytes]:
    text = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **settings}, indent=2)
    return {"tokenizer_config.json": text.encode()}


def _write(folder: epath.PathLike, files: Mapping[str, bytes]) -> None:
    folder = epath.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
