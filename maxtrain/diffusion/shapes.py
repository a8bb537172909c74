"""The data of a run that names none: a few drawn shapes with their captions, encoded in memory."""

import itertools

import numpy as np

from maxtrain.api import Config
from maxtrain.data.latents.dataset import Caption, Example, LatentDataset, check_finite, digest_of
from maxtrain.data.latents.sizes import Geometry, Size
from maxtrain.diffusion.encoders.choice import autoencoder_for
from maxtrain.diffusion.encoding import encode_captions

DESCRIPTION = 'built-in drawings, from "a red circle" to "a blue square"; dataset_path names your own'
_COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1)}
_NORMS = {"circle": 2, "diamond": 1, "square": np.inf}  # Each shape is a ball in one of these.
_RADII = (0.5, 0.7)
_HELD_OUT_RADII = (0.6,)


class Shapes(LatentDataset):
    def __init__(self, config: Config, held_out: bool):
        drawings = list(itertools.product(_COLOURS, _NORMS, _HELD_OUT_RADII if held_out else _RADII))
        self._latents = _encode_drawings(config, drawings)
        self._captions = [f"a {colour} {shape}" for colour, shape, _ in drawings]
        distinct = ["", *dict.fromkeys(self._captions)]
        self._encoded = dict(zip(distinct, encode_captions(config, distinct), strict=True))
        self.sizes = [Size(*latents.shape[1:]) for latents in self._latents]
        self.marks = [digest_of(drawing) for drawing in drawings]
        self.text_length = config.max_sequence_length

    def read(self, index: int, epoch: int) -> Example:
        return Example(self._latents[index], self._encoded[self._captions[index]])

    def empty_caption(self) -> Caption:
        return self._encoded[""]


def _encode_drawings(config: Config, drawings: list[tuple[str, str, float]]) -> list[np.ndarray]:
    autoencoder = autoencoder_for(config)
    size = Geometry.of(config).pixels
    latents = [autoencoder.encode(_draw(size, *drawing)[None])[0] for drawing in drawings]
    check_finite("the built-in drawings", *latents)
    return latents


def _draw(size: Size, colour: str, shape: str, radius: float) -> np.ndarray:
    """On black. In a clip the shape shrinks to half its size."""
    _, height, width = size
    offsets = np.mgrid[:height, :width] + 0.5 - np.reshape([height / 2, width / 2], (2, 1, 1))
    distance = np.linalg.norm(offsets, _NORMS[shape], axis=0) / (min(height, width) / 2)
    is_inside = distance < np.linspace(radius, radius / 2, size.frames)[:, None, None]
    return np.where(is_inside[..., None], np.array(_COLOURS[colour], np.float32), np.float32(-1))
