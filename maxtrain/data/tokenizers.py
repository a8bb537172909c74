"""Finds a tokenizer in a file, a folder or the hub, and tells its kind."""

import json
import os
import re
from collections.abc import Sequence

from etils import epath

from maxtrain.data.tokenizer_kinds import (
    COMPANIONS,
    FILES,
    ByteTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    TiktokenTokenizer,
    Tokenizer,
)
from maxtrain.errors import DataError

__all__ = ["Tokenizer", "load_tokenizer", "with_special_tokens"]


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
    if kind and kind not in FILES:
        raise DataError(f"tokenizer_type is {kind!r}, not one of {', '.join(FILES)}")
    if not path and kind != "bytes":
        raise DataError(f"tokenizer_path is empty, and tokenizer_type={kind!r} needs one")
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
        wanted = [*FILES.values(), *COMPANIONS]
        return epath.Path(
            huggingface_hub.snapshot_download(name, allow_patterns=wanted, token=access_token or None)
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"there is no such file, and the hub does not give it ({reason})") from error


def _load(path: epath.Path, kind: str) -> Tokenizer:
    in_folder = path.is_dir()
    if in_folder:
        names = dict.fromkeys([FILES[kind]] if kind in ("sentencepiece", "tiktoken") else FILES.values())
        path = next((path / name for name in names if (path / name).exists()), path)
        if path.is_dir():
            raise FileNotFoundError(f"it holds no {' or '.join(names)}")
    model = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    found = _detect(model)
    files = {}
    if found == "huggingface" or (in_folder and found == "sentencepiece" and kind != found):
        files = {
            name: (path.parent / name).read_bytes() for name in COMPANIONS if (path.parent / name).exists()
        }
    if found == "sentencepiece" and "tokenizer_config.json" in files:  # A folder from before tokenizer.json.
        settings = json.loads(files["tokenizer_config.json"])
        rule = settings.get("add_bos_token", False), settings.get("add_eos_token", False)
        model, found = SentencePieceTokenizer(model).as_json(*rule), "huggingface"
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
