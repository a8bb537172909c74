"""Encoders without weights, for models that are trained from scratch and for trying things out."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence

import einops
import numpy as np
from jaxtyping import Float

from maxtrain.diffusion.encoders.interface import EncodedText, Latents, Pixels
from maxtrain.diffusion.encoders.prompts import CutNotice

# Luminance, orange against blue, and green against magenta, each with its usual size in photographs.
_COLOURS = np.array([[1, 1, 1], [1, 0, -1], [-1, 2, -1]]) / np.sqrt([[3], [2], [6]])
_COLOUR_SIZES = (1.0, 0.3, 0.1)
_FALL_PER_FREQUENCY = 4


class CosineAutoencoder:
    """A patch of pixels becomes the largest terms of its discrete cosine transform, much as in JPEG.

    The first three channels are its mean grey and colour. Those beyond its number of values are zero.
    """

    def __init__(self, channels: int, spatial_factor: int, temporal_factor: int):
        self._patch = {"t": temporal_factor, "y": spatial_factor, "x": spatial_factor}
        self._analysis, self._synthesis = _transforms(channels, spatial_factor, temporal_factor)

    def encode(self, pixels: Pixels) -> Latents:
        # The first frame has a latent frame to itself, so it is held for the length of one.
        held = np.repeat(pixels[:, :1], self._patch["t"] - 1, axis=1)
        clip = np.concatenate([held, pixels], axis=1)
        patches = einops.rearrange(clip, "b (f t) (h y) (w x) c -> b f h w (t y x c)", **self._patch)
        return np.moveaxis(patches @ self._analysis, -1, 1).astype(np.float32)

    def decode(self, latents: Latents) -> Pixels:
        patches = (np.moveaxis(latents, 1, -1) @ self._synthesis).astype(np.float32)
        clip = einops.rearrange(patches, "b f h w (t y x c) -> b (f t) (h y) (w x) c", **self._patch)
        first = clip[:, : self._patch["t"]].mean(axis=1, keepdims=True)
        return np.concatenate([first, clip[:, self._patch["t"] :]], axis=1)


def _transforms(channels: int, side: int, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrices from a patch to its latent, and back."""
    values = frames * side * side * 3
    terms = itertools.product(range(frames), range(side), range(side), range(3))
    largest = sorted(terms, key=lambda term: (any(term[:3]), -_usual_size(term)))[:channels]
    analysis = np.zeros((values, channels))
    synthesis = np.zeros((channels, values))
    for channel, term in enumerate(largest):
        time, row, column, colour = term
        factors = _cosine(time, frames), _cosine(row, side), _cosine(column, side), _COLOURS[colour]
        pattern = np.einsum("t,y,x,c->tyxc", *factors).ravel()
        scale = math.sqrt(values) * _usual_size(term)
        analysis[:, channel] = pattern / scale
        synthesis[channel] = pattern * scale
    return analysis, synthesis


def _usual_size(term: tuple[int, int, int, int]) -> float:
    *frequencies, colour = term
    return _COLOUR_SIZES[colour] / (1 + _FALL_PER_FREQUENCY * math.hypot(*frequencies))


def _cosine(frequency: int, length: int) -> Float[np.ndarray, " length"]:
    wave = np.cos(np.pi * frequency * (np.arange(length) + 0.5) / length)
    return wave / np.linalg.norm(wave)


class WordEncoder:
    """Each word or punctuation mark is a fixed random vector. It knows no meanings, and no order."""

    def __init__(self, text_dim: int, pooled_dim: int):
        self.text_dim = text_dim
        self.pooled_dim = pooled_dim  # 0 for a model that takes no pooled vector
        self._cut_notice = CutNotice()

    def encode(self, prompts: Sequence[str], length: int) -> EncodedText:
        text = np.zeros((len(prompts), length, self.text_dim), np.float32)
        pooled = np.zeros((len(prompts), self.pooled_dim), np.float32)
        for row, prompt in enumerate(prompts):
            words = re.findall(r"\w+|\S", prompt.casefold())
            self._cut_notice.check(prompt, len(words), length)
            words = words[:length]
            for position, word in enumerate(words):
                text[row, position] = _word_vector(word, self.text_dim)
                pooled[row] += _word_vector(word, self.pooled_dim) / math.sqrt(len(words))
        return EncodedText(text, pooled if self.pooled_dim else None)


def _word_vector(word: str, width: int) -> Float[np.ndarray, " width"]:
    """Of variance 1. NumPy's generators may change between releases, and a hash does not."""
    digest = hashlib.shake_128(word.encode(errors="replace")).digest(width)
    uniform = (np.frombuffer(digest, np.uint8) + 0.5) / 256
    return (uniform - 0.5) * math.sqrt(12)
