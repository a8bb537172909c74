"""The row that a diffusion model trains on: one picture's or clip's latents, and its encoded caption."""

import copy
import zlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from maxtrain.api import Config, Field, Format
from maxtrain.data.latents.dataset import LatentDataset
from maxtrain.data.latents.sizes import Geometry, Size
from maxtrain.errors import ConfigError, DataError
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
        self.spec = spec
        self.geometry = Geometry.of(config)
        self._dtype: str = config.dtype
        self._lay_out((self.geometry.in_latents(self.geometry.pixels),), config.max_sequence_length)

    def fitted_to(self, dataset: LatentDataset) -> Self:
        """The format whose buckets and text are the dataset's."""
        other = copy.copy(self)
        other._lay_out(dataset.buckets, dataset.text_length)
        return other

    def _lay_out(self, buckets: tuple[Size, ...], text_length: int) -> None:
        """The first bucket is the largest, so that the step that is compiled first needs the most memory."""
        self.buckets = buckets
        self.token_shape = (self.spec.tokens(buckets[0]),)
        room = tuple(max(sides) for sides in zip(*buckets, strict=True))
        fields = {
            "latents": Field((self.spec.latent_channels, *room), "float32"),
            "size": Field((3,)),
            "text": Field((text_length, self.spec.text_dim), self._dtype),
            "example": Field((), "uint32"),
        }
        if self.spec.pooled_size:
            fields["pooled"] = Field((self.spec.pooled_size,), "float32")
        self.fields = fields

    def describe_rows(self, count: int) -> str:
        frames, height, width = self.geometry.in_pixels(self.buckets[0])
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
        completed = defaults | dict(rows)
        self._check_sizes(np.asarray(completed["size"]))
        return completed

    def _check_sizes(self, sizes: np.ndarray) -> None:
        """A step is compiled for one bucket, and would take any other size for that."""
        if sizes.shape[1:] != (3,):  # The check of the batch's shapes says more.
            return
        found = sorted({tuple(size) for size in sizes.tolist() if any(size)})
        if len(found) > 1:
            raise DataError(f"The rows of a batch must have one size, and not {found[0]} and {found[1]}.")
        if found and found[0] not in self.buckets:
            allowed = " or ".join(str(tuple(bucket)) for bucket in self.buckets)
            pixels = self.geometry.in_pixels(Size(*found[0]))
            raise DataError(
                f"The latents have {found[0]} frames, rows and columns, but the keys ask for {allowed}. "
                f"Set height={pixels.height} width={pixels.width} num_frames={pixels.frames}."
            )

    def random_row(self, seed: int, index: int) -> Any:
        random = np.random.default_rng([seed, index])
        row: dict[str, Any] = {
            "size": np.array(self.buckets[0], np.int32),
            "example": np.array(index, np.uint32),
        }
        for name in ("latents", "text", "pooled"):
            if name in self.fields:
                row[name] = random.standard_normal(self.fields[name].shape, np.float32)
        return row
