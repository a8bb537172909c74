"""Random latents and text, for timing a run without any data."""

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

from maxtrain.data.latents.dataset import Caption, Example, LatentDataset
from maxtrain.data.latents.format import LatentFormat

DESCRIPTION = "synthetic (fresh normal latents; text cut at random from one pool of normals)"
_EXAMPLES = 32  # in an epoch, and so in an evaluation
_POOL_TEXTS = 2


class SyntheticLatents(LatentDataset):
    """Every epoch has other values.

    Drawing FLUX's 2 million text values for each row would take a host longer than the step takes its GPUs.
    """

    is_endless = True

    def __init__(self, format: LatentFormat, seed: int, held_out: bool):
        self._fields = format.fields
        self._seed = [seed, held_out]
        self.sizes = [format.buckets[0]] * _EXAMPLES
        self.marks = [f"synthetic {index}" for index in range(_EXAMPLES)]
        text = format.fields["text"]
        self.text_length, width = text.shape
        pool = np.random.default_rng(self._seed).standard_normal(_POOL_TEXTS * self.text_length * width)
        self._pool = pool.astype(text.dtype)

    def read(self, index: int, epoch: int) -> Example:
        random = np.random.default_rng([*self._seed, 1 + index, epoch])
        latents = random.standard_normal(self._fields["latents"].shape, np.float32)
        count = len(self._pool) // _POOL_TEXTS
        start = random.integers(len(self._pool) - count)
        text = self._pool[start : start + count].reshape(self._fields["text"].shape)
        pooled = None
        if "pooled" in self._fields:
            pooled = random.standard_normal(self._fields["pooled"].shape, np.float32)
        return Example(latents, Caption(text, pooled))
