"""Calls one of the C++ kernels that take and give only float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct


def call_in_float32(name: str, shapes: list[tuple[int, ...]], *operands: Array, **attributes: Any) -> Any:
    """One result for each of `shapes`."""
    results = [ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    kernel = jax.ffi.ffi_call(f"maxtrain_{name}", results, vmap_method="sequential")
    return kernel(*(x.astype(jnp.float32) for x in operands), **attributes)
