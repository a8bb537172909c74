"""Tokenizers of four kinds behind one interface. Their libraries are imported when first needed."""

import abc
import base64
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from maxtrain.data import tokenizer_json
from maxtrain.errors import DataError

__all__ = ["Tokenizer", "load_tokenizer", "with_special_tokens"]

# The file that each kind is kept in. A folder with several is read as the first.
_FILES = {
    "huggingface": "tokenizer.json",
    "sentencepiece": "tokenizer.model",
    "tiktoken": "tokenizer.model",
    "bytes": "tokenizer.bytes",
}
_COMPANIONS = (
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
    adds_bos: bool = True
    adds_eos: bool = False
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

    def export(self, folder: epath.PathLike) -> None:
        """Writes the files from which transformers' `AutoTokenizer` gives the same ids."""
        _write(folder, self._exported_files())

    @abc.abstractmethod
    def _exported_files(self) -> Mapping[str, bytes]: ...

    def _name_ends(self, bos: tuple[str, int] | None, eos: tuple[str, int] | None) -> None:
        self.bos_id, self.eos_id = bos[1] if bos else None, eos[1] if eos else None
        self.stop_ids = frozenset([eos[1]] if eos else [])
        self.special_tokens = {key: end[0] for key, end in [("bos_token", bos), ("eos_token", eos)] if end}

    def _as_json(self, description: dict[str, Any], add_bos: bool, add_eos: bool) -> bytes:
        ends = [("bos_token", self.bos_id, add_bos), ("eos_token", self.eos_id, add_eos)]
        marks = ({self.special_tokens[key]: id_} if add and id_ is not None else {} for key, id_, add in ends)
        return tokenizer_json.dump(description, *marks)

    def _converted(self, description: dict[str, Any]) -> dict[str, bytes]:
        # Here, text that spells a special token stays text. transformers has to be told so.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}
        return {
            "tokenizer.json": self._as_json(description, self.adds_bos, self.adds_eos),
            "tokenizer_config.json": json.dumps(settings | self.special_tokens, indent=2).encode(),
        }


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self._model, self._files = model, {_FILES["sentencepiece"]: model}
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(model)
        self.vocab_size = processor.vocab_size()
        ends = processor.bos_id(), processor.eos_id()
        self._name_ends(*((processor.id_to_piece(end), end) if end >= 0 else None for end in ends))
        self.adds_bos = self.bos_id is not None

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode(texts, num_threads=min(len(texts), _cores()) or 1)

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def _exported_files(self) -> dict[str, bytes]:
        return self._converted(tokenizer_json.from_sentencepiece(self._model))


class TiktokenTokenizer(Tokenizer):
    """Llama 3's file of ranked tokens, with Llama 3's pattern and special tokens, which the file lacks."""

    def __init__(self, model: bytes) -> None:
        import tiktoken

        self._files = {_FILES["tiktoken"]: model}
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
        self.vocab_size = count + len(_LLAMA3_SPECIAL)
        self._name_ends((_LLAMA3_SPECIAL[0], count), (_LLAMA3_SPECIAL[1], count + 1))
        self.stop_ids |= {count + _LLAMA3_SPECIAL.index(name) for name in ("<|eom_id|>", "<|eot_id|>")}

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._encoding.encode_ordinary_batch(texts, num_threads=_cores())

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode([token for token in ids if token < len(self._ranks)])

    def _exported_files(self) -> dict[str, bytes]:
        return self._converted(tokenizer_json.from_ranks(self._ranks, _LLAMA3_PATTERN, _LLAMA3_SPECIAL))


class ByteTokenizer(Tokenizer):
    """The 256 bytes of UTF-8, then BOS and EOS."""

    def __init__(self) -> None:
        self._files, self.vocab_size = {_FILES["bytes"]: b"bytes\n"}, 258
        self._name_ends(("<s>", 256), ("</s>", 257))

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def _exported_files(self) -> dict[str, bytes]:
        ranks = {bytes([byte]): byte for byte in range(256)}
        return self._converted(tokenizer_json.from_ranks(ranks, r"\s+", ["<s>", "</s>"]))


class HuggingFaceTokenizer(Tokenizer):
    """A `tokenizer.json`, with whichever of its companion files there are."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        settings, names, generation = (json.loads(files.get(name, b"{}")) for name in _COMPANIONS[:3])
        self._backend, self._encode = tokenizer_json.load(files["tokenizer.json"], settings)
        vocabulary = self._backend.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1

        named = {key: value for key, value in (names | settings).items() if key.endswith("_token")}
        usual = {
            key: next(filter(vocabulary.__contains__, usual), None) for key, usual in _USUAL_TOKENS.items()
        }
        texts = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in (usual | named).items()
        }
        self.special_tokens = {key: text for key, text in texts.items() if isinstance(text, str)}
        self.bos_id, self.eos_id = (vocabulary.get(texts[key]) for key in ("bos_token", "eos_token"))
        stops = generation.get("eos_token_id")
        stops = [self.eos_id, *(stops if isinstance(stops, list) else [stops])]
        self.stop_ids = frozenset(stop for stop in stops if stop is not None)

        marked = self._backend.encode("a").ids
        grew = len(marked) > len(self.encode("a"))
        self.adds_bos, self.adds_eos = grew and marked[0] == self.bos_id, grew and marked[-1] == self.eos_id

        template = files.get("chat_template.jinja", b"").decode() or settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.chat_template = template

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [list(encoding.ids) for encoding in self._encode(texts, add_special_tokens=False)]

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids)

    def _exported_files(self) -> dict[str, bytes]:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self.special_tokens}
        return {"tokenizer_config.json": json.dumps(settings, indent=2).encode(), **self._files}


def with_special_tokens(
    tokenizer: Tokenizer, ids: Sequence[int], add_bos: bool | None, add_eos: bool | None
) -> list[int]:
    """`ids` between BOS and EOS, unless they are there already. None follows the tokenizer's own rule."""

    def mark(token: int | None, wanted: bool | None, usual: bool, end: Sequence[int]) -> list[int]:
        return (
            [token]
            if token is not None and (usual if wanted is None else wanted) and token not in end
            else []
        )

    bos = mark(tokenizer.bos_id, add_bos, tokenizer.adds_bos, ids[:1])
    return [*bos, *ids, *mark(tokenizer.eos_id, add_eos, tokenizer.adds_eos, ids[-1:])]


def load_tokenizer(path: epath.PathLike, kind: str = "", access_token: str = "") -> Tokenizer:
    """Loads a file, folder or hub name. `kind` is `tokenizer_type`; by default the content tells it."""
    if kind and kind not in _FILES:
        raise DataError(f"tokenizer_type is {kind!r}, not one of {', '.join(_FILES)}")
    if not path and kind != "bytes":
        raise DataError(f"A {kind} tokenizer needs a tokenizer_path".replace("  ", " "))
    try:
        return ByteTokenizer() if kind == "bytes" else _load(_locate(os.fspath(path), access_token), kind)
    except Exception as error:  # The tokenizers library raises the base class.
        raise DataError(f"Cannot load the tokenizer {path}: {error}") from error


def _locate(name: str, access_token: str) -> epath.Path:
    path = epath.Path(name).expanduser()
    if path.exists():
        return path
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not re.search(
        r"\.(json|model)$|/tokenizer\.", name
    )
    if not on_hub:
        raise FileNotFoundError("there is no such file or folder")
    import huggingface_hub

    try:
        wanted = [*_FILES.values(), *_COMPANIONS]
        return epath.Path(
            huggingface_hub.snapshot_download(name, allow_patterns=wanted, token=access_token or None)
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"there is no such file, and the hub does not give it ({reason})") from error


def _load(path: epath.Path, kind: str) -> Tokenizer:
    in_folder = path.is_dir()
    if in_folder:
        names = dict.fromkeys([_FILES[kind]] if kind in ("sentencepiece", "tiktoken") else _FILES.values())
        path = next((path / name for name in names if (path / name).exists()), path)
        if path.is_dir():
            raise FileNotFoundError(f"it holds no {' or '.join(names)}")
    model = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    found = _detect(model)
    files = {}
    if found == "huggingface" or (in_folder and found == "sentencepiece" and kind != found):
        files = {
            name: (path.parent / name).read_bytes() for name in _COMPANIONS if (path.parent / name).exists()
        }
    if found == "sentencepiece" and "tokenizer_config.json" in files:  # A folder from before tokenizer.json.
        settings = json.loads(files["tokenizer_config.json"])
        rule = settings.get("add_bos_token", False), settings.get("add_eos_token", False)
        description = tokenizer_json.from_sentencepiece(model)
        model, found = SentencePieceTokenizer(model)._as_json(description, *rule), "huggingface"
    if kind not in ("", found):
        raise ValueError(
            f"tokenizer_type is {kind} but the file is of type {found}; leave tokenizer_type unset"
        )
    if found == "huggingface":
        return HuggingFaceTokenizer({"tokenizer.json": model, **files})
    if found == "bytes":
        return ByteTokenizer()
    return TiktokenTokenizer(model) if found == "tiktoken" else SentencePieceTokenizer(model)


def _detect(model: bytes) -> str:
    patterns = {
        "huggingface": rb'\s*\{\s*"',
        "tiktoken": rb"[A-Za-z0-9+/=]+ \d+\s",
        "bytes": rb"bytes\s*$",
        "sentencepiece": rb"(?s)\n.{1,2}\n",
    }
    for kind, pattern in patterns.items():
        if re.match(pattern, model):
            return kind
    raise ValueError(
        f"it is not a SentencePiece model, tokenizer.json or tiktoken file: it starts {model[:40]!r}"
    )


def _write(folder: epath.PathLike, files: Mapping[str, bytes]) -> None:
    folder = epath.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
