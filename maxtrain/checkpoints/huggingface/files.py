"""The files of a Hugging Face model, from a folder or the hub, and the tensors in them."""

import contextlib
import json
import math
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from etils import epath

from maxtrain.errors import CheckpointError, ConfigError
from maxtrain.runtime.hub import commit_of
from maxtrain.runtime.paths import absolute, is_remote
from maxtrain.settings import Settings

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODEL_INDEX = "model_index.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
# A model has either of the first two, and perhaps shards in place of the others.
_ALTERNATIVES = (CONFIG, MODEL_INDEX, SINGLE, DIFFUSERS_WEIGHTS)
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8"}
_LONGEST_HEADER = 100_000_000  # the safetensors format's own limit
LARGEST_CONFIG = 4_000_000  # bytes
_DEEPEST = 32


@dataclass(frozen=True)
class ModelFiles(Settings):
    """The folder, or the commit on the hub, that `hf_model` names."""

    hf_model: str
    hf_access_token: str = field(default="", repr=False)
    hf_revision: str = ""
    # The keys that named it, for messages.
    key: ClassVar[str] = "hf_model"
    revision_key: ClassVar[str] = "hf_revision"

    def fetch(self, file: str) -> epath.Path | None:
        """One of its files; None if it has no such file."""
        name = self.hf_model
        folder = absolute(name)
        if folder.is_dir():
            if self.hf_revision:
                raise ConfigError(
                    f"{self.revision_key}={self.hf_revision} chooses a revision on the hub, but "
                    f"{self.key}={name} is a folder. Leave {self.revision_key} out, "
                    "or name the model on the hub."
                )
            return folder / file if (folder / file).exists() else None
        if folder.exists():
            raise CheckpointError(f"{self.key}={name} is a file. Name the folder that holds {CONFIG}.")
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise CheckpointError(f"{self.key}={name} does not exist. Name a folder, or a model on the hub.")
        return self._download(file)

    def commit(self) -> str:
        """The commit that all its files come from. Empty for a folder, also one that is gone."""
        if not absolute(self.hf_model).is_dir():
            with contextlib.suppress(CheckpointError):
                if self.fetch(CONFIG) or self.fetch(MODEL_INDEX):
                    return commit_of(self.hf_model, self.hf_revision, self.hf_access_token)
        return ""

    def _download(self, file: str) -> epath.Path | None:
        from huggingface_hub import errors, hf_hub_download

        token = self.hf_access_token
        commit = ""
        try:
            commit = commit_of(self.hf_model, self.hf_revision, token)
            return epath.Path(hf_hub_download(self.hf_model, file, revision=commit, token=token or None))
        except Exception as error:  # The hub's client and its transports raise many kinds.
            # Offline, the cache cannot say that the model has no such file.
            may_be_absent = commit and posixpath.basename(file) in _ALTERNATIVES
            unknown = isinstance(error, errors.LocalEntryNotFoundError) and not may_be_absent
            if isinstance(error, errors.EntryNotFoundError) and not unknown:
                return None
            reason = str(error).strip().partition("\n")[0]
            at = f" at {self.revision_key}={self.hf_revision}" if self.hf_revision else ""
            raise CheckpointError(
                f"{self.key}={self.hf_model} is not a folder, and the hub does not give its {file}{at} "
                f"({reason.replace(token, '...') if token else reason}).\n"
                "Check the name; a gated or private model needs hf_access_token."
            ) from None


def read_json(file: epath.Path, most_bytes: int = _LONGEST_HEADER) -> dict[str, Any]:
    if file.is_dir():
        raise CheckpointError(f"{file} is a folder, and not a JSON file.")
    if (size := file.stat().length) > most_bytes:
        raise CheckpointError(f"{file} has {size:,} bytes, and the limit is {most_bytes:,}.")
    too_deep = CheckpointError(f"{file} nests its values too deep: the limit is {_DEEPEST} levels.")
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{file} is not JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} must hold a JSON object.")
    if _depth(content) > _DEEPEST:
        raise too_deep
    return content


def _depth(content: Any) -> int:
    depth = 0
    level = [content]
    while level := [value for value in level if isinstance(value, list | dict)]:
        depth += 1
        level = [item for value in level for item in (value.values() if isinstance(value, dict) else value)]
    return depth


@dataclass(frozen=True)
class Tensor:
    """A stored tensor. The safetensors library reads neither strided views nor from an object store."""

    name: str
    file: epath.Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes

    def read(self, row: int | None = None) -> np.ndarray:
        """The tensor, or one index of its first axis. Of a local file, only what is then used is read."""
        dtype, shape = np.dtype(self.dtype), self.shape if row is None else self.shape[1:]
        size = math.prod(shape) * dtype.itemsize
        start = self.offset + (row or 0) * size
        if not is_remote(self.file):
            return np.memmap(self.file, dtype, "r", start, shape)
        with self.file.open("rb") as file:
            file.seek(start)
            return np.frombuffer(file.read(size), dtype).reshape(shape)  # type: ignore[call-overload]


def list_tensors(model: ModelFiles, single: str = SINGLE) -> list[Tensor]:
    """`single` is the file that holds them all, unless an index beside it names shards."""
    name = model.hf_model
    if whole := model.fetch(single):
        return read_header(whole)
    index_name = f"{single}.index.json"
    if not (index := model.fetch(index_name)):
        raise CheckpointError(
            f"{model.key}={name} holds neither {single} nor {index_name}. Pickled weights, such as "
            "pytorch_model.bin, are never read, because they can run code: save them as safetensors."
        )
    places = read_json(index).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or not all(re.fullmatch(r"\w[\w.-]*", shard) for shard in shards):
        raise CheckpointError(f"{index} must have a weight_map that names files in its own folder.")
    tensors = []
    for shard in shards:
        if not (file := model.fetch(posixpath.join(posixpath.dirname(single), shard))):
            raise CheckpointError(f"{model.key}={name} lacks {shard}, which {index_name} names.")
        tensors += read_header(file)
    return tensors


def read_header(path: epath.Path) -> list[Tensor]:
    """A safetensors file is the length of a JSON header, the header, and the tensors end to end."""
    import ml_dtypes  # noqa: F401  teaches NumPy the name bfloat16

    try:
        length, entries = _read_entries(path)
        entries.pop("__metadata__", None)
        tensors, end = [], 8 + length
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            first, last = entry["data_offsets"]
            size = last - first
            dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
            tensor = Tensor(name, path, end, dtype, tuple(entry["shape"]), size)
            if entry["dtype"] in _DTYPES:
                size = math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
            if (8 + length + first, last - first) != (end, size):
                raise ValueError(f"{name} is not where its header says")
            tensors.append(tensor)
            end += size
        if end != path.stat().length:
            raise ValueError(f"it has {path.stat().length:,} bytes, and its header describes {end:,}")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is truncated or damaged: {error}. Download or copy it again."
        ) from None
    return tensors


def read_metadata(path: epath.Path) -> dict[str, str]:
    """The texts in the header of a file that `read_header` accepts."""
    _, entries = _read_entries(path)
    return entries.get("__metadata__") or {}


def _read_entries(path: epath.Path) -> tuple[int, Any]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")  # type: ignore[arg-type]
        if length > _LONGEST_HEADER:
            raise ValueError("it does not start as a safetensors file does")
        return length, json.loads(file.read(length))
