"""The tokenizers' interface, and the kinds that are one file. Libraries are imported when first needed."""

import abc
import base64
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from etils import epath

from maxtrain.data.tokenizers import exporting, json_format
from maxtrain.data.tokenizers.tiktoken_encodings import encoding_named

# The file that each kind is kept in. A folder with several is read as the first.
FILES = {
    "huggingface": "tokenizer.json",
    "sentencepiece": "tokenizer.model",
    "tiktoken": "tokenizer.model",
    "bytes": "tokenizer.bytes",
}
GENERATION_CONFIG = "generation_config.json"
NOTE = "maxtrain_tokenizer.json"  # Marks a folder that `save` wrote, and holds what its other files lack.
_ID_OPTIONS = ("bos_token_id", "eos_token_id", "pad_token_id")


def token_ids_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a model's config.json that name tokens. A multimodal model's are in two places."""
    ids: dict[str, Any] = {}
    for level in (options.get("text_config") or {}, options):
        ids |= {key: level[key] for key in _ID_OPTIONS if level.get(key) is not None}
    return ids


def as_ids(option: int | list[int] | None) -> list[int]:
    """An option such as `eos_token_id` may name no id, one, or several."""
    if option is None:
        return []
    return option if isinstance(option, list) else [option]


def joined_ids(*options: int | list[int] | None) -> int | list[int] | None:
    """One such option that names the ids of all these."""
    ids = list(dict.fromkeys(index for option in options for index in as_ids(option)))
    if len(ids) > 1:
        return ids
    return ids[0] if ids else None


def templates_by_name(stored: Any) -> dict[str, str]:
    """A `chat_template` of a JSON file is one template, or a list of `name` and `template`."""
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    if isinstance(stored, dict):
        return stored
    return {"default": stored} if stored else {}


class ChatChoice(NamedTuple):
    """How a run writes conversations, beyond what its tokenizer's own files say."""

    templates: Mapping[str, str] = {}  # By name. If there are any, they replace the tokenizer's own.
    variables: Mapping[str, Any] = {}  # Extras for the template, such as `enable_thinking`.
    date: str = ""  # The day that `strftime_now` gives; empty is today.
    stop_ids: Sequence[int] = ()  # The templates' end-of-turn tokens.


class Located(NamedTuple):
    """Tokens, and the characters of the text that each stands for."""

    ids: list[int]
    starts: list[int]
    ends: list[int]


class Tokenizer(abc.ABC):
    """Text to ids and back. `adds_bos` and `adds_eos` are its own rule, which `encode` does not apply."""

    kind: ClassVar[str]
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None = None
    stop_ids: frozenset[int]  # Every id that ends a reply.
    special_tokens: dict[str, str]
    adds_bos: bool
    adds_eos: bool
    chat = ChatChoice()
    _own_templates: Mapping[str, str] = {}
    is_invented = False  # Whether a run trained it on its own text, so that no data holds its ids.
    model_ids: Mapping[str, Any] = {}  # What its model's config.json says: see `token_ids_in`.
    _generation: Mapping[str, Any] = {}  # Its model's generation_config.json.
    _marks: tuple[list[int], list[int]] | None = None  # All that its own rule puts before and after a text.
    _files: dict[str, bytes]

    def adopt(self, model_ids: Mapping[str, Any], generation_config: bytes | None) -> None:
        """Keeps what a model's own files say about tokens, for decoding, saving and exporting."""
        self.model_ids = {**self.model_ids, **model_ids}
        if generation_config is not None:
            self._add_generation_config(generation_config)
        for options in (self.model_ids, self._generation):
            self.stop_ids |= set(as_ids(options.get("eos_token_id")))

    def adopt_chat(self, chat: ChatChoice) -> None:
        """Keeps a run's choice, for decoding, saving and exporting."""
        self.chat = chat
        self.stop_ids |= set(chat.stop_ids)

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """By name, such as `default` and `tool_use`."""
        return self.chat.templates or self._own_templates

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def _add_generation_config(self, content: bytes) -> None:
        """Where it has one of its own too, that one wins, and a reply stops at the ids of both."""
        generation = json.loads(content)
        if self._generation and self._generation != generation:
            stops = joined_ids(self._generation.get("eos_token_id"), generation.get("eos_token_id"))
            generation |= {**self._generation, "eos_token_id": stops}
            content = json.dumps(generation, indent=2).encode()
        self._generation = generation
        self._files[GENERATION_CONFIG] = content

    def marks(self, add_bos: bool | None, add_eos: bool | None) -> tuple[list[int], list[int]]:
        """The ids that go before and after a text. None follows the tokenizer's own rule."""
        bos = as_ids(self.bos_id)
        eos = as_ids(self.eos_id)
        before, after = self._marks or (bos if self.adds_bos else [], eos if self.adds_eos else [])
        if add_bos is not None:
            before = (bos or before) if add_bos else []
        if add_eos is not None:
            after = (eos or after) if add_eos else []
        return before, after

    def used_ids(self) -> Sequence[int]:
        """The ids that stand for a token. Any other row of a model's vocabulary is padding."""
        return range(self.vocab_size)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    @abc.abstractmethod
    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encodes on all cores where the library can."""

    @property
    def can_encode_in_pieces(self) -> bool:
        """Whether a token depends only on the text near it."""
        return True

    def encode_to_arrays(self, texts: list[str]) -> list[np.ndarray]:
        """As `encode_batch`, with an array of integers for each text."""
        return [np.fromiter(ids, np.int32, len(ids)) for ids in self.encode_batch(texts)]

    def encode_rendered(self, text: str) -> Located:
        """For the text of a chat template: it reads the spellings of special tokens, and adds none."""
        (encoding,) = self._chat_backend.encode_batch([text], add_special_tokens=False)
        offsets = encoding.offsets
        return Located(encoding.ids, [start for start, _ in offsets], [end for _, end in offsets])

    def spell(self, ids: Sequence[int]) -> str:
        """As `decode`, but with the special tokens."""
        return self._chat_backend.decode(list(ids), skip_special_tokens=False)

    def first_control_token(self, ids: Sequence[int]) -> int | None:
        """The first that is special but not BOS, or else the first that was added to the vocabulary."""
        added = self._chat_backend.get_added_tokens_decoder()
        others = [index for index in ids if index != self.bos_id or index == self.eos_id]
        visible = [index for index in others if index in added and added[index].content.strip()]
        special = [index for index in visible if added[index].special or index in self.stop_ids]
        return next(iter(special or visible), None)

    @functools.cached_property
    def _chat_backend(self) -> Any:
        """This tokenizer in Hugging Face's library, which gives offsets, and gives an export its ids."""
        raise NotImplementedError(f"{type(self).__name__} cannot encode conversations.")

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens, and ids past the vocabulary, with which models pad theirs."""
        return self._decode([int(token) for token in ids if 0 <= token < self.vocab_size])

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def save(self, folder: epath.PathLike) -> None:
        """Writes the files from which `load_tokenizer(folder)` gives this tokenizer back."""
        _write(folder, {**self._files, NOTE: json.dumps(self._note(), indent=2).encode()})

    def _note(self) -> dict[str, Any]:
        note = {
            "kind": self.kind,
            "files": sorted(self._files),
            "model_ids": self.model_ids,
            "is_invented": self.is_invented,
        }
        return note if self.chat == ChatChoice() else note | {"chat": self.chat._asdict()}

    def export(
        self, folder: epath.PathLike, add_bos: bool | None = None, add_eos: bool | None = None
    ) -> None:
        """Writes the files from which transformers' `AutoTokenizer` gives the same ids, marked as asked."""
        files = self._exported(*self.marks(add_bos, add_eos))
        # transformers stops only at the ids of this file, or without it at those of config.json.
        generation = self._generation or self.config_ids()
        stops = as_ids(generation.get("eos_token_id"))
        needed = {*as_ids(self.eos_id), *self.chat.stop_ids} if self._generation and stops else self.stop_ids
        if missing := sorted(needed - set(stops)):
            generation = {**generation, "eos_token_id": [*stops, *missing]}
            files[GENERATION_CONFIG] = json.dumps(generation, indent=2).encode()
        _write(folder, files)

    def config_ids(self) -> dict[str, Any]:
        """The options that name tokens in an export's config.json."""
        own = {"bos_token_id": self.bos_id, "eos_token_id": self.eos_id, "pad_token_id": self.pad_id}
        return {**own, **self.model_ids}

    def _exported(self, before: list[int], after: list[int]) -> dict[str, bytes]:
        """The files of an export that puts these ids before and after each text."""
        raise NotImplementedError(f"{type(self).__name__} cannot be exported.")

    def _chat_as_settings(self) -> dict[str, Any]:
        """What tokenizer_config.json needs, for transformers to write conversations as the run did."""
        if not self.chat.templates:
            return {}
        named = [{"name": name, "template": text} for name, text in self.chat.templates.items()]
        is_single = list(self.chat.templates) == ["default"]
        return {"chat_template": self.chat_template if is_single else named, "split_special_tokens": False}

    def _rule_as_settings(self, before: list[int], after: list[int]) -> dict[str, bool]:
        """For programs that take the rule from tokenizer_config.json."""
        return {"add_bos_token": self.bos_id in before, "add_eos_token": self.eos_id in after}


class _Token(NamedTuple):
    text: str
    id: int


class _Convertible(Tokenizer):
    """A kind that is exported as a `tokenizer.json`, since transformers does not read its own file.

    It reads the spelling of a special token as ordinary text.
    """

    def __init__(self, model: bytes, vocab_size: int, bos: _Token | None, eos: _Token | None) -> None:
        self._files = {FILES[self.kind]: model}
        self._bos = bos
        self._eos = eos
        self.vocab_size = vocab_size
        self.bos_id = bos.id if bos else None
        self.eos_id = eos.id if eos else None
        self.stop_ids = frozenset(as_ids(self.eos_id))
        by_role = {"bos_token": bos, "eos_token": eos}
        self.special_tokens = {role: token.text for role, token in by_role.items() if token}
        self.adds_bos = bos is not None
        self.adds_eos = False

    @abc.abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The parts of a `tokenizer.json` that give the same ids."""

    def as_json(self, add_bos: bool, add_eos: bool) -> bytes:
        """This tokenizer as a `tokenizer.json` that adds BOS and EOS as asked, if it has them."""
        before = [self._bos] if add_bos and self._bos else []
        after = [self._eos] if add_eos and self._eos else []
        processor = json_format.marking(before, after)
        return json.dumps({"version": "1.0", **self._describe(), "post_processor": processor}).encode()

    @functools.cached_property
    def _chat_backend(self) -> Any:
        backend, _ = json_format.load(self.as_json(add_bos=False, add_eos=False), {})
        return backend

    def _exported(self, before: list[int], after: list[int]) -> dict[str, bytes]:
        description = json.loads(self.as_json(bool(before), bool(after)))
        settings = {
            "split_special_tokens": True,
            **self._rule_as_settings(before, after),
            **self._chat_as_settings(),
        }
        originals = {name: content for name, content in self._files.items() if name != FILES["bytes"]}
        return originals | exporting.frozen_files(description, settings, self.special_tokens)


class SentencePieceTokenizer(_Convertible):
    """A SentencePiece model, BPE or unigram."""

    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        bos = self._token(self._processor.bos_id())
        eos = self._token(self._processor.eos_id())
        super().__init__(model, self._processor.vocab_size(), bos, eos)
        if pad := self._token(self._processor.pad_id()):
            self.pad_id = pad.id
            self.special_tokens["pad_token"] = pad.text

    def _token(self, index: int) -> _Token | None:
        """SentencePiece gives -1 as the id of a token that the model lacks."""
        return _Token(self._processor.id_to_piece(index), index) if index >= 0 else None

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        threads = max(min(len(texts), _cores()), 1)
        return self._processor.encode(texts, num_threads=threads)

    @property
    def can_encode_in_pieces(self) -> bool:
        """A unigram model sums its scores over the whole text, and their rounding settles close choices."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        model = ModelProto.FromString(self._processor.serialized_model_proto())
        return model.trainer_spec.model_type != model.trainer_spec.UNIGRAM

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def _describe(self) -> dict[str, Any]:
        return json_format.from_sentencepiece(self._processor.serialized_model_proto())


class TiktokenTokenizer(_Convertible):
    """A file of ranked tokens, with the pattern and special tokens of the encoding `name`."""

    kind = "tiktoken"

    def __init__(self, model: bytes, name: str) -> None:
        import tiktoken

        words = model.split()  # Each line is a token in base64, and its rank.
        tokens = map(base64.b64decode, words[::2])
        ranks = map(int, words[1::2])
        self._ranks = dict(zip(tokens, ranks, strict=True))
        self._ranked_ids = set(self._ranks.values())
        self.name = name
        self._rules = encoding_named(name, len(self._ranks))
        special = self._rules.special

        last = max(self._ranked_ids)
        special_among_ranks = sum(index < last for index in special.values())
        has_repeats = len(self._ranked_ids) < len(self._ranks)
        has_gaps = has_repeats or min(self._ranked_ids) < 0 or last >= len(self._ranks) + special_among_ranks
        lacks_a_byte = any(bytes([byte]) not in self._ranks for byte in range(256))
        if has_gaps or lacks_a_byte:
            raise ValueError("its ranks have gaps, or do not cover every byte")
        if taken := self._ranked_ids & set(special.values()):
            raise ValueError(f"it has the rank {min(taken)}, which is the id of a special token in {name}")
        self._encoding = tiktoken.Encoding(
            name, pat_str=self._rules.pattern, mergeable_ranks=self._ranks, special_tokens={}
        )

        bos = _Token(self._rules.bos, special[self._rules.bos]) if self._rules.bos else None
        eos = _Token(self._rules.eos, special[self._rules.eos])
        super().__init__(model, max(self.used_ids()) + 1, bos, eos)
        self.stop_ids |= {special[text] for text in self._rules.more_stops}

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._encoding.encode_ordinary_batch(texts, num_threads=_cores())

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode([token for token in ids if token in self._ranked_ids])

    def used_ids(self) -> list[int]:
        return [*self._ranked_ids, *self._rules.special.values()]

    def _note(self) -> dict[str, Any]:
        return super()._note() | {"tiktoken_encoding": self.name}

    def _describe(self) -> dict[str, Any]:
        return json_format.from_ranks(self._ranks, self._rules.pattern, self._rules.special)


class ByteTokenizer(_Convertible):
    """The 256 bytes of UTF-8, then BOS and EOS."""

    kind = "bytes"

    def __init__(self) -> None:
        super().__init__(b"bytes\n", 258, bos=_Token("<s>", 256), eos=_Token("</s>", 257))

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def encode_to_arrays(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def _describe(self) -> dict[str, Any]:
        ranks = {bytes([byte]): byte for byte in range(256)}
        return json_format.from_ranks(ranks, r"\s+", {"<s>": 256, "</s>": 257})


def _write(folder: epath.PathLike, files: Mapping[str, bytes]) -> None:
    folder = epath.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _cores() -> int:
    """How many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
