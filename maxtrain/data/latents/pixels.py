"""Decodes a picture or a clip, and brings it to its bucket's size."""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from maxtrain.data.latents.buckets import Buckets
from maxtrain.errors import ConfigError

_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # The further frames of a JPEG or a TIFF are no clip.
# A video decoder would take the tiles of such a picture for streams, and give only the first.
_HEIF_STARTS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")
_DEFAULT_DELAY_MS = 100  # What browsers give an animation's frame that states next to none.
_TIME_SLACK = 0.002  # Some containers round a frame's time to a millisecond.


class Unusable(Exception):
    """A file that gives no example. The message says why."""


class _Frame(NamedTuple):
    picture: Callable[[], Any]  # called only for the frames that are kept
    until: float  # seconds from the clip's start to when the next frame takes over


def read_pixels(file: IO[bytes], buckets: Buckets, fps: float) -> np.ndarray:
    """[frames, height, width, 3], from -1 to 1. Raises `Unusable`."""
    try:
        frames = _decode(file, buckets, fps)
    except (Unusable, ConfigError):
        raise
    except Exception as error:  # The decoders raise all kinds.
        raise Unusable(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from error
    return np.stack(frames).astype(np.float32) / 255 * 2 - 1


def _decode(file: IO[bytes], buckets: Buckets, fps: float) -> list[np.ndarray]:
    pillow = _library("PIL.Image")
    try:
        image = pillow.open(file)
    except pillow.UnidentifiedImageError:
        file.seek(0)
        if file.read(12)[4:] in _HEIF_STARTS:
            raise Unusable("it is a HEIF picture, which is not read: convert it to JPEG or PNG") from None
        file.seek(0)
        return _resampled(_video_frames(file), buckets, fps)
    if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
        return _resampled(_animation_frames(image), buckets, fps)
    if not buckets.takes_pictures:
        raise Unusable(f"it is a picture, and a clip needs {buckets.clip_lengths[-1]} frames")
    upright = _library("PIL.ImageOps").exif_transpose(image)
    return [_fitted(upright, buckets.sides_for(upright.height, upright.width))]


def _resampled(frames: Iterator[_Frame], buckets: Buckets, fps: float) -> list[np.ndarray]:
    """The frames that are on the screen at each 1/`fps` of a second, from the start."""
    longest = buckets.clip_lengths[0]
    kept: list[np.ndarray] = []
    count, seconds = 0, 0.0
    for picture, seconds in frames:
        count += 1
        copies = min(math.ceil((seconds - _TIME_SLACK) * fps), longest) - len(kept)
        if copies > 0:
            image = picture()
            sides = kept[0].shape[:2] if kept else buckets.sides_for(image.height, image.width)
            kept += [_fitted(image, sides)] * copies
        if len(kept) == longest:
            break
    length = buckets.frames_for(len(kept))
    if length is None:
        rate = count / seconds if seconds else 0
        raise Unusable(
            f"it is too short: {count} frames at {rate:.4g} a second make {len(kept)} at fps={fps:g}, "
            f"and a clip needs {buckets.clip_lengths[-1]}"
        )
    return kept[:length]


def _animation_frames(image: Any) -> Iterator[_Frame]:
    milliseconds = 0
    for frame in _library("PIL.ImageSequence").Iterator(image):
        frame.load()  # Only then does a WebP know its delay.
        delay = frame.info.get("duration") or 0
        milliseconds += delay if delay > 10 else _DEFAULT_DELAY_MS
        yield _Frame(frame.copy, milliseconds / 1000)


def _video_frames(file: IO[bytes]) -> Iterator[_Frame]:
    """Each frame has its own time, so the rate may vary."""
    # No protocol is allowed, or a playlist under a clip's name could open other files and addresses.
    with _library("av").open(file, mode="r", options={"protocol_whitelist": "none"}) as container:
        if not container.streams.video:
            raise Unusable("it holds no picture")
        stream = container.streams.video[0]
        usual = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        pixel_shape = float(stream.sample_aspect_ratio or 1)
        first_time = None
        seconds = 0.0
        for frame, following in itertools.pairwise(itertools.chain(container.decode(stream), [None])):
            assert frame is not None
            if first_time is None:
                first_time = frame.time or 0.0
            if following is None or following.time is None:
                seconds += usual
            else:
                seconds = following.time - first_time
            yield _Frame(functools.partial(_upright_frame, frame, pixel_shape), seconds)


def _upright_frame(frame: Any, pixel_shape: float) -> Any:
    """As a player shows it: with square pixels, and turned as the camera was."""
    image = frame.to_image().resize((round(frame.width * pixel_shape), frame.height))
    return image.rotate(frame.rotation, expand=True)


def _fitted(image: Any, sides: tuple[int, ...]) -> np.ndarray:
    """Scaled to cover the height and width, and cropped around its centre."""
    height, width = sides
    lanczos = _library("PIL.Image").Resampling.LANCZOS
    return np.asarray(_library("PIL.ImageOps").fit(_as_rgb(image), (width, height), lanczos))


def _as_rgb(image: Any) -> Any:
    """Pillow's own conversion clips 16 bits to white, and shows whatever lies under what is transparent."""
    pillow = _library("PIL.Image")
    if image.mode.startswith("I") or image.mode == "F":
        scale = 255 if image.mode == "F" else 255 / 65535
        image = pillow.fromarray(np.rint(np.asarray(image) * scale).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            "Reading pictures and clips needs the diffusion extra: install it, or pip install pillow av."
        ) from None
