"""Patches as tokens, and rotary positions over their frame, row and column."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

Latents = Float[Array, "batch channels frames rows columns"]
Patches = Float[Array, "batch tokens values"]
Triple = tuple[int, int, int]  # frames, rows, columns


class Rotation(NamedTuple):
    """For each token and each of a head's dimensions. The first of a pair has the sine's negative."""

    cos: Float[Array, "length 1 dim"]
    sin: Float[Array, "length 1 dim"]


def grid_of(latents: Latents, patch: Triple) -> Triple:
    """The tokens along each axis."""
    size = latents.shape[2:]
    if len(size) != len(patch) or any(side % part for side, part in zip(size, patch, strict=True)):
        raise ValueError(
            f"Latents must be [batch, channels, frames, rows, columns], in whole patches of {patch}, "
            f"and not {latents.shape}."
        )
    frames, rows, columns = (side // part for side, part in zip(size, patch, strict=True))
    return frames, rows, columns


def positions_in(grid: Triple) -> Float[np.ndarray, "tokens 3"]:
    return np.indices(grid, np.float32).reshape(len(grid), -1).T


def to_patches(latents: Latents, patch: Triple) -> Patches:
    """A token's values are ordered by channel, then frame, row and column."""
    batch, channels = latents.shape[:2]
    frames, rows, columns = grid_of(latents, patch)
    x = latents.reshape(batch, channels, frames, patch[0], rows, patch[1], columns, patch[2])
    return x.transpose(0, 2, 4, 6, 1, 3, 5, 7).reshape(batch, frames * rows * columns, -1)


def from_patches(patches: Patches, grid: Triple, patch: Triple, channels_last: bool = False) -> Latents:
    """Undoes `to_patches`. With `channels_last`, a token's values are ordered by channel last."""
    batch = len(patches)
    if channels_last:
        x = patches.reshape(batch, *grid, *patch, -1).transpose(0, 7, 1, 4, 2, 5, 3, 6)
    else:
        x = patches.reshape(batch, *grid, -1, *patch).transpose(0, 4, 1, 5, 2, 6, 3, 7)
    return x.reshape(batch, -1, *(tokens * part for tokens, part in zip(grid, patch, strict=True)))


def rotation_at(positions: Float[Array, "length axes"], axes_dims: tuple[int, ...], base: float) -> Rotation:
    """Each axis turns its own dimensions, with frequencies that start afresh."""
    angles = []
    for axis, dims in enumerate(axes_dims):
        frequencies = base ** -(np.arange(0, dims, 2) / dims)
        angles.append(positions[:, axis, None].astype(jnp.float32) * frequencies.astype(np.float32))
    by_dimension = jnp.repeat(jnp.concatenate(angles, axis=-1), 2, axis=-1)[:, None]
    signs = np.resize(np.array([-1, 1], np.float32), by_dimension.shape[-1])
    return Rotation(jnp.cos(by_dimension), jnp.sin(by_dimension) * signs)
