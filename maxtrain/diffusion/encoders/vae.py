"""What the two pretrained autoencoders share: they take one picture or clip at a time, piece by piece."""

import abc
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from maxtrain.checkpoints.huggingface.files import Tensor
from maxtrain.diffusion.encoders.architecture import Architecture
from maxtrain.diffusion.encoders.device import computing, load
from maxtrain.diffusion.encoders.history import History
from maxtrain.diffusion.encoders.interface import Latents, Pixels
from maxtrain.diffusion.encoders.layers import Frames
from maxtrain.diffusion.encoders.weights import Shape, Weights, shapes_used_by


class Vae(Architecture):
    @property
    @abc.abstractmethod
    def channels(self) -> int: ...

    @property
    @abc.abstractmethod
    def spatial_factor(self) -> int: ...

    @property
    @abc.abstractmethod
    def temporal_factor(self) -> int: ...

    @abc.abstractmethod
    def encode(self, weights: Weights, history: History, pixels: Frames) -> Frames:
        """A piece of a clip becomes one frame of normalised latents."""

    @abc.abstractmethod
    def decode(self, weights: Weights, history: History, latents: Frames) -> Frames:
        """One frame of normalised latents becomes a piece of a clip."""

    def shapes(self) -> dict[str, Shape]:
        return _shapes(self)


@functools.cache
def _shapes(vae: Vae) -> dict[str, Shape]:
    def there_and_back(weights: Weights) -> Frames:
        history = History({}, is_first_piece=False)  # The first piece skips some layers.
        pixels = jnp.zeros((vae.temporal_factor, vae.spatial_factor, vae.spatial_factor, 3))
        return vae.decode(weights, history, vae.encode(weights, history, pixels))

    return shapes_used_by(there_and_back)


class PretrainedAutoencoder:
    """It is small, and 16 bits would show in its pictures, so it is held in float32 at any `dtype`."""

    def __init__(self, vae: Vae, tensors: Mapping[str, Tensor], dtype: str):
        self._vae = vae
        self._dtype = dtype
        self._arrays = {name: load(tensor, "float32") for name, tensor in tensors.items()}

    def encode(self, pixels: Pixels) -> Latents:
        factor = self._vae.temporal_factor
        if (pixels.shape[1] - 1) % factor:
            raise ValueError(f"{pixels.shape[1]} frames are not one more than a multiple of {factor}.")
        encode = type(self._vae).encode
        return np.moveaxis(np.stack([self._in_pieces(encode, clip, factor) for clip in pixels]), -1, 1)

    def decode(self, latents: Latents) -> Pixels:
        decode = type(self._vae).decode
        return np.stack([self._in_pieces(decode, clip, 1) for clip in np.moveaxis(latents, 1, -1)])

    def _in_pieces(self, method: Callable, clip: np.ndarray, piece_frames: int) -> np.ndarray:
        """The device holds one piece at a time, so its memory does not grow with the clip's length."""
        pieces = np.split(np.asarray(clip, np.float32), range(1, len(clip), piece_frames))
        results = []
        earlier: dict[str, Frames] = {}
        with computing(self._dtype):
            for piece in pieces:
                result, earlier = run_piece(method, self._vae, self._arrays, earlier, piece)
                results.append(np.asarray(result))
        return np.concatenate(results)


@functools.partial(jax.jit, static_argnames=("method", "vae"), donate_argnames="earlier")
def run_piece(
    method: Callable, vae: Vae, arrays: dict[str, jax.Array], earlier: dict[str, Frames], piece: Frames
) -> tuple[Frames, dict[str, Frames]]:
    """`method` is the class's `encode` or `decode`. Also gives the next piece's `earlier`."""
    history = History(dict(earlier), is_first_piece=not earlier)
    return method(vae, Weights.of(arrays), history, piece), history.frames
