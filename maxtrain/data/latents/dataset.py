"""What every kind of diffusion data offers: numbered examples, which can be read in any order."""

import abc
import collections
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maxtrain.data.latents.sizes import Geometry, Size
from maxtrain.errors import DataError

_SHOWN_SKIPS = 20


class Caption(NamedTuple):
    """An encoded caption."""

    text: np.ndarray  # [tokens, text_dim]; tokens at the end that are all zeros may be left out
    pooled: np.ndarray | None


class Example(NamedTuple):
    latents: np.ndarray  # [channels, frames, rows, columns]
    caption: Caption
    sigma: float = 0.0  # the noise level to evaluate it at, if the dataset `has_sigmas`


class Skipped(NamedTuple):
    """A file or a row that gives no example."""

    name: str
    reason: str


class LatentDataset(abc.ABC):
    sizes: Sequence[Size]  # of each example's latents
    marks: Sequence[str]  # a digest of each example, which depends on no path or date
    text_length: int
    skipped: Sequence[Skipped] = ()
    has_sigmas: bool = False
    is_endless: bool = False  # whatever `num_epoch` says

    @abc.abstractmethod
    def read(self, index: int, epoch: int) -> Example:
        """Several threads call this at once. Raises `DataError`."""

    def empty_caption(self) -> Caption | None:
        """The encoding of the empty prompt, if it is known."""
        return None

    @property
    def buckets(self) -> tuple[Size, ...]:
        """The sizes that occur, the largest first."""
        return tuple(sorted(set(self.sizes), key=lambda size: (size.volume, size), reverse=True))


@dataclass(frozen=True)
class Census:
    """How many examples there are of each size, and what was left out."""

    dataset: LatentDataset
    geometry: Geometry

    def describe(self) -> str:
        sizes = ", ".join(f"{count:,} of {size}" for size, count in self._counts().items())
        line = f"Examples: {len(self.dataset.sizes):,} ({sizes})."
        return f"{line} {describe_skipped(self.dataset.skipped)}".strip()

    def results(self) -> dict[str, Any]:
        used = {"examples": len(self.dataset.sizes), "buckets": self._counts()}
        return used | count_skipped(self.dataset.skipped)

    def _counts(self) -> dict[str, int]:
        counts = collections.Counter(self.dataset.sizes)
        return {str(self.geometry.in_pixels(size)): counts[size] for size in self.dataset.buckets}


def count_skipped(skipped: Sequence[Skipped]) -> dict[str, Any]:
    return {"skipped": len(skipped), "skipped_files": [one._asdict() for one in skipped]}


def describe_skipped(skipped: Sequence[Skipped]) -> str:
    if not skipped:
        return ""
    lines = [f"  {name}: {reason}" for name, reason in skipped[:_SHOWN_SKIPS]]
    if len(skipped) > _SHOWN_SKIPS:
        lines.append(f"  and {len(skipped) - _SHOWN_SKIPS:,} more; results_file lists them all")
    return "\n".join([f"Skipped: {len(skipped):,}.", *lines])


def check_finite(what: str, *arrays: np.ndarray | None) -> None:
    """`what` names the encoders' output, which is about to be stored."""
    if not all(array is None or np.isfinite(array).all() for array in arrays):
        raise DataError(
            f"The encoding of {what} is not finite, and is not used. "
            "Check the weights at encoders_path, or set dtype=float32."
        )


def digest_of(value: Any) -> str:
    """Of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
