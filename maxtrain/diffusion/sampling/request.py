"""What the keys ask to be sampled, read as the family's pipeline in diffusers reads its arguments."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maxtrain.api import Config
from maxtrain.data.latents.sizes import Geometry
from maxtrain.diffusion.encoders.interface import EncodedText, Latents, TextEncoder
from maxtrain.diffusion.sampling.samplers import SAMPLERS, Schedule
from maxtrain.errors import ConfigError, DataError
from maxtrain.inference.prompts import check_unicode, read_prompts
from maxtrain.layers.diffusion.positions import from_patches
from maxtrain.models.diffusion.specs import DiffusionSpec, FluxSpec
from maxtrain.models.registry import model_spec
from maxtrain.runtime.paths import absolute

_NOISE_STREAM = 2**30 + 3  # keeps the noise apart from other draws of the same seed


class Conventions(NamedTuple):
    """Where diffusers' pipelines differ."""

    second_pass_key: str  # the scale of guidance by a second pass
    packed_noise: bool  # its `latents` are tokens
    even_steps: bool  # see `Schedule.levels`
    makes_clips: bool  # its result has an axis of frames, even for one


_FLUX = Conventions("true_cfg_scale", packed_noise=True, even_steps=True, makes_clips=False)
_WAN = Conventions("guidance_scale", packed_noise=False, even_steps=False, makes_clips=True)


class Texts(NamedTuple):
    prompts: EncodedText  # a row for each prompt
    negative: EncodedText | None  # one row, if there is a second pass


class Request:
    """Samples are numbered prompt by prompt. Making this checks the prompts and the noise file."""

    def __init__(self, config: Config):
        spec = model_spec(config)
        assert isinstance(spec, DiffusionSpec)
        geometry = Geometry.of(config)
        self._config = config
        self._conventions = _FLUX if isinstance(spec, FluxSpec) else _WAN
        self.spec = spec
        self.pixels = geometry.pixels
        self.size = geometry.in_latents(geometry.pixels)
        self._grid = tuple(side // part for side, part in zip(self.size, spec.patch, strict=True))
        self.has_frames = self._conventions.makes_clips or self.pixels.frames > 1

        self.solve = SAMPLERS[config.sampler].solve
        self.levels = Schedule.of(config).levels(math.prod(self._grid), self._conventions.even_steps)
        self.guidance: float = config.guidance_scale  # for a model that takes it as an input
        self.second_pass_scale: float = config[self._conventions.second_pass_key]
        self.has_second_pass = self.second_pass_scale > 1

        self.prompts = _prompts(config)
        self._given_noise = self._read_noise() if config.initial_noise_file else None
        self.count = len(self.prompts) * config.samples_per_prompt
        if self._given_noise is not None:
            self.count = len(self._given_noise)
        self.per_prompt = self.count // len(self.prompts)

    @property
    def columns(self) -> int | None:
        """A grid has a row for each prompt, if there are several of each."""
        return self.per_prompt if 1 < self.per_prompt < self.count else None

    def noise(self, number: int) -> np.ndarray:
        if self._given_noise is not None:
            return self._given_noise[number]
        random = np.random.default_rng([self._config.init_weights_seed, _NOISE_STREAM, number])
        return random.standard_normal((self.spec.latent_channels, *self.size), np.float32)

    def encode(self, encoder: TextEncoder) -> Texts:
        config = self._config

        def encoded(prompts: list[str]) -> EncodedText:
            result = encoder.encode(prompts, config.max_sequence_length)
            if not all(np.isfinite(x).all() for x in result if x is not None):
                raise DataError("The text encoder's output is not finite. Its weights may be damaged.")
            return result

        prompts = encoded(self.prompts)
        if self._uses_prompt_2:
            prompts = prompts._replace(text=encoded([config.prompt_2]).text)
        return Texts(prompts, encoded([config.negative_prompt]) if self.has_second_pass else None)

    def describe(self) -> str:
        frames, height, width = self.pixels
        kind = "clip" if frames > 1 else "picture"
        parts = [f"{self.count} {kind}{'s' if self.count > 1 else ''} {width} wide and {height} high"]
        if frames > 1:
            parts.append(f"{frames} frames")
        parts.append(f"{len(self.levels)} {self._config.sampler} steps")
        if self.spec.takes_guidance:
            parts.append(f"guidance {self.guidance:g} as an input")
        if self.has_second_pass:
            parts.append(f"guidance {self.second_pass_scale:g} by a second pass")
        return ", ".join(parts)

    def notices(self) -> Iterator[str]:
        """Names the keys that are set, and change nothing."""
        config = self._config
        key = self._conventions.second_pass_key
        if config.negative_prompt and not self.has_second_pass:
            yield f"negative_prompt has no effect unless {key} is above 1."
        if config.prompt_2 and config.prompts_file:
            yield "prompt_2 has no effect beside prompts_file."

    @property
    def _uses_prompt_2(self) -> bool:
        return bool(self._config.prompt_2 and self.spec.pooled_size and not self._config.prompts_file)

    def _read_noise(self) -> Latents:
        config = self._config
        spec = self.spec
        name = f"initial_noise_file={config.initial_noise_file}"
        noise = _read_array(config.initial_noise_file, name)
        shape: tuple[int, ...]
        if self._conventions.packed_noise:
            shape, axes = (math.prod(self._grid), spec.patch_values), "tokens, values of a token"
        else:
            shape, axes = (spec.latent_channels, *self.size), "channels, frames, rows, columns"
        if noise.shape[1:] != shape or not len(noise):
            frames, height, width = self.pixels
            raise DataError(
                f"{name} has shape {list(noise.shape)}, but height={height}, width={width} and "
                f"num_frames={frames} need [samples, {', '.join(map(str, shape))}]: samples, {axes}."
            )
        asked = len(self.prompts) * config.samples_per_prompt
        if len(noise) % len(self.prompts) or (config.samples_per_prompt > 1 and len(noise) != asked):
            raise DataError(
                f"{name} has noise for {len(noise)} samples, but the prompts and samples_per_prompt "
                f"ask for {asked}."
            )
        if self._conventions.packed_noise:
            return from_patches(noise, self._grid, spec.patch)  # type: ignore[arg-type, return-value]
        return noise


def _prompts(config: Config) -> list[str]:
    found = read_prompts(config.prompts_file) if config.prompts_file else [config.prompt]
    prompts = [prompt for prompt in found if isinstance(prompt, str)]
    if len(prompts) < len(found):
        raise ConfigError(
            f"prompts_file={config.prompts_file} holds conversations. Give each row a text `prompt`."
        )
    for prompt in (*prompts, config.prompt_2, config.negative_prompt):
        check_unicode(prompt)
    return prompts


def _read_array(path: str, name: str) -> np.ndarray:
    try:
        with absolute(path).open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[type-var]
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.") from None
    except Exception as error:  # A damaged header fails in NumPy's parser, in many ways.
        raise DataError(f"{name} is not one array of numbers as numpy.save writes it: {error}") from None
    if not np.issubdtype(array.dtype, np.floating):
        raise DataError(f"{name} holds {array.dtype}. Save it as float32.")
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise DataError(f"{name} holds values that are not finite.")
    return array
