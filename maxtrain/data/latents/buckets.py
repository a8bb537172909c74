"""The size that a picture or a clip is brought to. Each size costs a compilation, so there are few."""

import functools
import math
from dataclasses import dataclass

from maxtrain.data.latents.sizes import Geometry
from maxtrain.settings import Settings

_SHAPES = (1, 4 / 3, 3 / 2, 16 / 9, 7 / 3)  # the long side over the short one
_SAME_SHAPE = 1.06  # Within this factor of the keys' own shape, theirs is taken.
_LENGTHS = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)  # as shares of `num_frames`


@dataclass(frozen=True)
class Buckets(Settings):
    """No bucket has more tokens than the size that the keys ask for."""

    geometry: Geometry
    size_buckets: bool

    def sides_for(self, height: int, width: int) -> tuple[int, int]:
        """The height and width that cut the least from a picture of this shape."""
        return min(self._sides, key=lambda sides: _mismatch(sides[0] / sides[1], height / width))

    def frames_for(self, available: int) -> int | None:
        """How many of a clip's frames are kept. None if it has too few."""
        return next((length for length in self.clip_lengths if length <= available), None)

    @functools.cached_property
    def clip_lengths(self) -> list[int]:
        """The longest first."""
        longest = self.geometry.num_frames
        if not self.size_buckets:
            return [longest]
        step = self.geometry.patch_size[0] * self.geometry.vae_temporal_factor
        steps, shortest = divmod(longest - 1, step)
        counts = {min(steps, 1), *(math.ceil(steps * share) for share in _LENGTHS)}
        return sorted((1 + shortest + count * step for count in counts), reverse=True)

    @property
    def takes_pictures(self) -> bool:
        return self.geometry.num_frames == 1 or (self.size_buckets and self.geometry.patch_size[0] == 1)

    @functools.cached_property
    def _sides(self) -> list[tuple[int, int]]:
        """The keys' own come first, and so win a tie."""
        _, height, width = self.geometry.pixels
        if not self.size_buckets:
            return [(height, width)]
        row, column = (side * self.geometry.vae_spatial_factor for side in self.geometry.patch_size[1:])
        sides = [(height, width)]
        if width % row == 0 and height % column == 0:
            sides.append((width, height))
        own_shapes = [height / width for height, width in sides]
        tokens = (height // row) * (width // column)
        for shape in _SHAPES:
            short = math.sqrt(height * width / shape)
            rows = min(max(round(short / row), 1), tokens)
            columns = min(max(round(short / column), 1), tokens)
            wide = (rows * row, tokens // rows * column)
            tall = (tokens // columns * row, columns * column)
            side = math.isqrt(height * width)
            square = (max(side // row, 1) * row, max(side // column, 1) * column)
            for one in [square] if shape == 1 else [wide, tall]:
                if all(_mismatch(one[0] / one[1], own) > _SAME_SHAPE for own in own_shapes):
                    sides.append(one)
        return sides


def _mismatch(shape: float, other: float) -> float:
    return max(shape / other, other / shape)
