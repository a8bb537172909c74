"""The row that a diffusion model trains on: one picture's or clip's latents, and its encoded caption."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxtrain.api import Config, Field, Format
from maxtrain.data.latents.sizes import Geometry
from maxtrain.errors import ConfigError
from maxtrain.models.diffusion.specs import DiffusionSpec
from maxtrain.models.registry import model_spec


class LatentFormat(Format):
    """Its fields:

    - `latents`, normalised: [channels, frames, rows, columns], padded at the ends to hold any bucket;
    - `size`: their own frames, rows and columns, which all rows of a step share. Zeros mark a row of padding;
    - `text`, and `pooled` for a model that takes it: the encoded caption;
    - `example`: a number that, with the seed and the step, decides the row's noise and its level.
    """

    name = "latents"
    counts_tokens = False

    def __init__(self, config: Config):
        spec = model_spec(config)
        if not isinstance(spec, DiffusionSpec):
            raise ConfigError(
                f"objective={config.objective} trains a diffusion model, and not "
                f"decoder_block={config.decoder_block}. Start from base_flux_dev.yml or base_wan_1_3b.yml."
            )
        geometry = Geometry.of(config)
        self._pixels = geometry.pixels
        self.buckets = tuple(geometry.in_latents(size) for size in geometry.buckets)
        self.token_shape = (spec.tokens(self.buckets[0]),)
        room = tuple(max(sides) for sides in zip(*self.buckets, strict=True))
        fields = {
            "latents": Field((spec.latent_channels, *room), "float32"),
            "size": Field((3,)),
            "text": Field((config.max_sequence_length, spec.text_dim), config.dtype),
            "example": Field((), "uint32"),
        }
        if spec.pooled_size:
            fields["pooled"] = Field((spec.pooled_size,), "float32")
        self.fields = fields

    def describe_rows(self, count: int) -> str:
        frames, height, width = self._pixels
        noun = "clip" if frames > 1 else "picture"
        length = f" of {frames} frames" if frames > 1 else ""
        plural = "s" if count > 1 else ""
        return f"{count} {noun}{plural}{length} of {width} x {height} ({self.token_shape[0]} tokens)"

    def encode(self, record: Mapping[str, Any]) -> Any:
        rows = self.complete({name: np.asarray(record[name])[None] for name in self.fields if name in record})
        return {name: values[0] for name, values in rows.items()}

    def complete(self, rows: Mapping[str, Any]) -> Mapping[str, Any]:
        """By default the latents fill their field, and an example is known by their checksum."""
        if "latents" not in rows:
            return rows
        latents = np.asarray(rows["latents"], np.float32)
        defaults = {
            "size": np.array([np.multiply(row.shape[1:], row.any()) for row in latents]),
            "example": np.array([zlib.crc32(row.tobytes()) for row in latents], np.uint32),
        }
        return defaults | dict(rows)

    def random_row(self, seed: int, index: int) -> Any:
        random = np.random.default_rng([seed, index])
        row = {"size": np.array(self.buckets[0], np.int32), "example": np.array(index, np.uint32)}
        for name in ("latents", "text", "pooled"):
            if name in self.fields:
                row[name] = random.standard_normal(self.fields[name].shape, np.float32)
        return row
