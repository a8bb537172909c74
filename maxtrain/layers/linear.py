"""The projection that every matrix of a block multiplies through."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from maxtrain.api import Axes, Role, WeightInfo
from maxtrain.layers.execution import Execution
from maxtrain.layers.lora import LowRank, Matmul, PackedKernel
from maxtrain.layers.weights import constant, normal


class Linear(nnx.Module):
    """`shape` is [inputs, outputs], or [experts, inputs, outputs] for one matrix per expert.

    Only `project` and `matrix` read its weights, so a change to those two reaches every layer.
    """

    role: ClassVar[Role] = "matrix"
    # `models/adapting.py` sets these. A packed projection has no `kernel`.
    lora: LowRank | None = None
    packed: PackedKernel | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: Axes,
        run: Execution,
        rngs: nnx.Rngs,
        bias: bool = False,
        sliced: bool = False,
    ):
        self.run = run
        *experts, inputs, outputs = shape
        # "embed" splits only weights. Activations of the model's width are whole on each device.
        self.output_axis = None if axes[-1] == "embed" else axes[-1]
        self.kernel = normal(run, rngs, shape, inputs**-0.5, WeightInfo(axes, self.role, sliced=sliced))
        self.bias = constant(run, (*experts, outputs), 0, (*axes[:-2], self.output_axis)) if bias else None

    def __call__(self, x: Array) -> Array:
        run = self.run

        def multiply(dot_general: Callable[..., Array], x: Array, kernel: Array) -> Array:
            dimensions = ((x.ndim - 1,), (0,)), ((), ())
            return dot_general(x.astype(run.dtype), kernel.astype(run.dtype), dimensions)

        matmul = functools.partial(multiply, run.dot_general)
        unquantized = functools.partial(multiply, run.kernels.dot_general)
        return run.constrain(self.project(x, matmul, adapter_matmul=unquantized), self.output_axis)

    def project(
        self,
        x: Array,
        matmul: Matmul,
        spread_bias: Callable[[Array], Array] = lambda bias: bias,
        adapter_matmul: Matmul | None = None,
    ) -> Array:
        """`matmul(x, kernel) + spread_bias(bias)`. Experts pass functions that know each row's expert.

        An adapter's two thin matrices go through `adapter_matmul`, which is `matmul` unless it is given.
        """
        y = self.packed(x, matmul, self.run.dtype) if self.packed else matmul(x, self.kernel.get_value())
        if self.lora:
            y += self.lora(x, adapter_matmul or matmul)
        if self.bias is None:
            return y
        bias = self.run.widened(self.bias[...])
        return (y.astype(jnp.float32) + spread_bias(bias)).astype(y.dtype)

    def matrix(self) -> Array:
        """The whole matrix, for a layer that multiplies by parts of it. That needs `sliced=True`."""
        matrix = self.packed.matrix() if self.packed else self.kernel.get_value()
        return matrix + self.lora.matrix() if self.lora else matrix

    @property
    def experts(self) -> int:
        """How many matrices it holds here: under `shard_map`, this device's."""
        stored = self.packed.codes if self.packed else self.kernel
        return len(stored.get_value())


class PlainLinear(Linear):
    """A projection outside attention and the MLPs. It is never quantized, and LoRA adapts it on request."""

    role = "other"

    def __call__(self, x: Array) -> Array:
        return self.run.constrain(self.project(x, self._multiply), self.output_axis)

    def _multiply(self, x: Array, kernel: Array) -> Array:
        run = self.run
        dimensions = ((x.ndim - 1,), (0,)), ((), ())
        return run.kernels.dot_general(x.astype(run.dtype), kernel.astype(run.dtype), dimensions)


class Float32Linear(PlainLinear):
    """One that multiplies in float32 whatever `dtype` is, for the few values that all tokens depend on."""

    def _multiply(self, x: Array, kernel: Array) -> Array:
        return jnp.matmul(x.astype(jnp.float32), kernel.astype(jnp.float32), precision=lax.Precision.HIGHEST)
