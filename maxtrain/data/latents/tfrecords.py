"""MaxDiffusion's TFRecords of latents and encoded text, for WAN and for FLUX."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from maxtrain.data.latents.dataset import Caption, Example, LatentDataset
from maxtrain.data.latents.format import LatentFormat
from maxtrain.data.latents.sizes import Size
from maxtrain.data.latents.tensors import parse_tensor
from maxtrain.data.readers.records import IndexEntry, TFRecordFile, is_tfrecord_header
from maxtrain.data.readers.shards import reading
from maxtrain.errors import DataError

_SUFFIX = re.compile(r"\.tfrec(ords?)?([-_.]\d+(-of-\d+)?)?(\.gz)?$", re.IGNORECASE)
_WAN_FEATURES = ("latents", "encoder_hidden_states")
# Packed latents, T5's output and CLIP's pooled one, whatever their names suggest.
_FLUX_FEATURES = ("pixel_values", "text_embeds", "prompt_embeds")
_READ_WHOLE_BYTES = 256 << 20

Features = Mapping[str, Any]


def has_tfrecord_name(path: epath.Path) -> bool:
    return bool(_SUFFIX.search(path.name))


def starts_as_tfrecord(path: epath.Path) -> bool:
    with reading(path), path.open("rb") as file:
        return is_tfrecord_header(file.read(64))  # type: ignore[arg-type]


class LatentRecords(LatentDataset):
    """The records decide the sizes and the text's length. Only `evaluation` reads their `timesteps`."""

    def __init__(self, name: str, paths: Sequence[epath.Path], format: LatentFormat, evaluation: bool):
        self._format = format
        with ThreadPoolExecutor(16) as pool:  # In an object store, each header costs a round trip.
            self._places = [place for places in pool.map(_index, paths) for place in places]
        if not self._places:
            raise DataError(f"{name} holds no records.")
        self.marks = [f"{entry.checksum.hex()} {entry.length}" for _, entry in self._places]
        self.has_sigmas = evaluation and "timesteps" in self._features(0)
        self.text_length = len(self._example(0).caption.text)
        self.sizes = self._find_sizes()

    def read(self, index: int, epoch: int) -> Example:
        example = self._of_same_text_length(index)
        size = Size(*example.latents.shape[1:])
        if size != self.sizes[index]:
            raise self._error(
                index,
                f"its latents are {size}, but those of another record of as many bytes are "
                f"{self.sizes[index]}. Train on one of the two shapes at a time",
            )
        return example

    def _find_sizes(self) -> list[Size]:
        """Of large data, one record speaks for all that have as many bytes, and `read` checks the others."""
        lengths = [entry.length for _, entry in self._places]
        kinds: Sequence[int] = lengths if sum(lengths) > _READ_WHOLE_BYTES else range(len(lengths))
        sizes: dict[int, Size] = {}
        for index, kind in enumerate(kinds):
            if kind not in sizes:
                sizes[kind] = Size(*self._of_same_text_length(index).latents.shape[1:])
        return [sizes[kind] for kind in kinds]

    def _of_same_text_length(self, index: int) -> Example:
        example = self._example(index)
        length = len(example.caption.text)
        if length != self.text_length:
            raise self._error(
                index,
                f"its text has {length} tokens, and the first record's {self.text_length}; pad all alike",
            )
        return example

    def _features(self, index: int) -> Features:
        file, entry = self._places[index]
        with reading(file.name):
            content = file.content_at(entry.offset)
        try:
            return file.parse(content)
        except ValueError as error:
            raise self._error(index, error) from None

    def _example(self, index: int) -> Example:
        features = self._features(index)
        try:
            example = _example_of(features, self._format)
            _check_fits(example, self._format)
            return example._replace(sigma=_sigma_of(features)) if self.has_sigmas else example
        except ValueError as error:
            raise self._error(index, error) from None

    def _error(self, index: int, problem: object) -> DataError:
        file, entry = self._places[index]
        return file.error_at(entry.offset, problem)


def _index(path: epath.Path) -> list[tuple[TFRecordFile, IndexEntry]]:
    if path.suffix.lower() == ".gz":
        raise DataError(f"{path} is compressed, so its records cannot be read in any order. Unpack it.")
    with reading(path):
        file = TFRecordFile(path)
        return [(file, entry) for entry in file.index()]


def _example_of(features: Features, format: LatentFormat) -> Example:
    wanted = _FLUX_FEATURES if format.spec.pooled_size else _WAN_FEATURES
    if not all(name in features for name in wanted):
        raise ValueError(f"this model needs {', '.join(wanted)}, but it holds {', '.join(sorted(features))}")
    if wanted is _WAN_FEATURES:
        text = _tensor(features, "encoder_hidden_states", axes=2)
        return Example(_tensor(features, "latents", axes=4), Caption(text, None))
    caption = Caption(_tensor(features, "text_embeds", axes=2), _tensor(features, "prompt_embeds", axes=1))
    return Example(_unpacked(features, format), caption)


def _tensor(features: Features, name: str, axes: int) -> np.ndarray:
    """A leading batch of one is dropped."""
    try:
        values = parse_tensor(features[name])
    except ValueError as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    if values.ndim == axes + 1 and len(values) == 1:
        values = values[0]
    if values.ndim != axes:
        raise ValueError(f"{name} must have {axes} dimensions, and has the shape {values.shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds values that are not finite. Encode it again, or remove the record")
    return values


def _unpacked(features: Features, format: LatentFormat) -> np.ndarray:
    """A FLUX token's values are ordered by channel, row and column."""
    tokens = _tensor(features, "pixel_values", axes=2)
    _, high, wide = format.spec.patch
    if tokens.shape[1] != format.spec.patch_values:
        raise ValueError(
            f"pixel_values has {tokens.shape[1]} values for each token, "
            f"but the model takes {format.spec.patch_values}"
        )
    rows, columns = _grid_of(features, len(tokens), format)
    patches = tokens.reshape(rows, columns, -1, high, wide)
    return patches.transpose(2, 0, 3, 1, 4).reshape(-1, 1, rows * high, columns * wide)


def _grid_of(features: Features, tokens: int, format: LatentFormat) -> tuple[int, int]:
    """The rows and columns of tokens: as `img_ids` numbers them, or else as the keys say."""
    if "img_ids" in features:
        rows, columns = (int(last) + 1 for last in _tensor(features, "img_ids", axes=2)[-1, -2:])
        if rows > 0 and rows * columns == tokens:
            return rows, columns
    _, high, wide = format.spec.patch
    _, height, width = format.buckets[0]
    if height * width != tokens * high * wide:
        raise ValueError(f"no img_ids say how its {tokens} tokens lie. Set height and width to the pictures'")
    return height // high, width // wide


def _check_fits(example: Example, format: LatentFormat) -> None:
    spec = format.spec
    text, pooled = example.caption
    widths = {
        "latent_channels": (len(example.latents), spec.latent_channels),
        "text_dim": (text.shape[1], spec.text_dim),
        "pooled_text_dim": (0 if pooled is None else len(pooled), spec.pooled_size),
    }
    for key, (found, wanted) in widths.items():
        if found != wanted:
            raise ValueError(f"it was encoded for {key}={found}, but the model has {key}={wanted}")
    size = example.latents.shape[1:]
    if np.remainder(size, spec.patch).any():
        raise ValueError(
            f"its latents have {size} frames, rows and columns, which patch_size={list(spec.patch)} "
            "does not divide"
        )


def _sigma_of(features: Features) -> float:
    match features.get("timesteps"):
        case [int() | float() as timestep] if 0 <= timestep <= 1000:
            return timestep / 1000
    raise ValueError("timesteps must be one number from 0 to 1000, in every record or in none")
