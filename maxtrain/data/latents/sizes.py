"""The sizes of pictures and clips, in pixels and in latents."""

from dataclasses import dataclass
from typing import NamedTuple

from maxtrain.errors import ConfigError
from maxtrain.settings import Settings


class Size(NamedTuple):
    """A picture is a clip of one frame."""

    frames: int
    height: int
    width: int

    @property
    def volume(self) -> int:
        return self.frames * self.height * self.width

    def __str__(self) -> str:
        """Height by width, and then by frames if it is a clip."""
        sides = f"{self.height}x{self.width}"
        return sides if self.frames == 1 else f"{sides}x{self.frames}"


@dataclass(frozen=True)
class Geometry(Settings):
    resolution: int
    height: int
    width: int
    num_frames: int
    patch_size: tuple[int, int, int]
    vae_spatial_factor: int
    vae_temporal_factor: int

    @property
    def pixels(self) -> Size:
        """The size that the keys ask for."""
        return Size(self.num_frames, self.height or self.resolution, self.width or self.resolution)

    def in_latents(self, pixels: Size) -> Size:
        """The first frame has a latent frame to itself."""
        frames = 1 + (pixels.frames - 1) // self.vae_temporal_factor
        return Size(frames, pixels.height // self.vae_spatial_factor, pixels.width // self.vae_spatial_factor)

    def in_pixels(self, latents: Size) -> Size:
        frames = 1 + (latents.frames - 1) * self.vae_temporal_factor
        return Size(frames, latents.height * self.vae_spatial_factor, latents.width * self.vae_spatial_factor)

    def check(self) -> None:
        """Refuses a size that is not made of whole tokens."""
        frames_per_token, *sides = self.patch_size
        for name, side in zip(("height", "width"), sides, strict=True):
            key = name if getattr(self, name) else "resolution"
            multiple = side * self.vae_spatial_factor
            if getattr(self, key) % multiple:
                raise ConfigError(f"{key}={getattr(self, key)} must be a multiple of {multiple}.")
        step = frames_per_token * self.vae_temporal_factor
        fewest = 1 + (frames_per_token - 1) * self.vae_temporal_factor
        if (self.num_frames - fewest) % step:
            raise ConfigError(
                f"num_frames={self.num_frames} must be one of {fewest}, {fewest + step}, "
                f"{fewest + 2 * step} and so on."
            )
