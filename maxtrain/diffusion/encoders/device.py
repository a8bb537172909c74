"""Encoders run on this process's first device, whatever mesh or job it is part of."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from maxtrain.checkpoints.huggingface.files import Tensor


def load(tensor: Tensor, dtype: str) -> jax.Array:
    """Only this one tensor is on the host meanwhile."""
    with jax.set_mesh(None):
        return jax.device_put(np.array(tensor.read(), dtype), jax.local_devices()[0]).block_until_ready()


@contextlib.contextmanager
def computing(dtype: str) -> Iterator[None]:
    """Unless `dtype` is float32, an accelerator may round the operands of float32 matmuls, as to TF32."""
    precision = "highest" if dtype == "float32" else "default"
    with jax.set_mesh(None), jax.default_matmul_precision(precision):
        yield
