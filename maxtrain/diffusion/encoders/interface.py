"""What is asked of an autoencoder and of a text encoder. Arrays are NumPy's, in float32."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

Pixels = Float[np.ndarray, "batch frames height width 3"]  # RGB, from -1 to 1
Latents = Float[np.ndarray, "batch channels frames rows columns"]  # normalised, as the transformer sees them


class EncodedText(NamedTuple):
    text: Float[np.ndarray, "batch length text_dim"]
    pooled: Float[np.ndarray, "batch pooled_dim"] | None


class Autoencoder(Protocol):
    def encode(self, pixels: Pixels) -> Latents:
        """The mean of each one's posterior."""

    def decode(self, latents: Latents) -> Pixels:
        """They are not clipped to their range, so that a value that is not finite still shows."""


class TextEncoder(Protocol):
    def encode(self, prompts: Sequence[str], length: int) -> EncodedText:
        """Each prompt is cut or padded to `length` tokens."""
