"""The C++ matmul, norms, gates and rotations of diffusion blocks, at sizes that no tile or vector divides."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtrain.kernels.cpu.build import build_error
from maxtrain.kernels.cpu.dense import NativeDotGeneral
from maxtrain.kernels.cpu.tokenwise import NativeTokenwise
from maxtrain.kernels.tokenwise import Tokenwise
from maxtrain.layers.diffusion.positions import positions_in, rotation_at
from maxtrain.runtime.chip import Chip

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs c++")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def value_and_gradients(function, *operands):
    @jax.jit
    def both(*operands):
        y, backward = jax.vjp(function, *operands)
        return y, *backward(normal(*y.shape).astype(y.dtype))

    return [np.asarray(x, np.float64) for x in both(*operands)]


def assert_close(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-5 * max(1, np.abs(exact).max()))


# The last needs more than one slab of the packed operand.
@pytest.mark.parametrize("sizes", [(8, 16, 1), (103, 300, 77), (290, 17, 531), (9, 2100, 1030)])
def test_a_matmul_and_its_gradients_are_numpys(sizes):
    assert not build_error("dense")
    tokens, inputs, outputs = sizes
    x, kernel, d_y = normal(2, tokens, inputs), normal(inputs, outputs), normal(2, tokens, outputs)

    def project(x, kernel):
        return NativeDotGeneral(Chip("cpu"))(x, kernel, (((2,), (0,)), ((), ())))

    assert "maxtrain_dense" in jax.jit(project).lower(x, kernel).as_text()
    wide = kernel.astype(np.float64)
    expected = x @ wide, d_y @ wide.T, np.tensordot(x.astype(np.float64), d_y, ((0, 1), (0, 1)))
    assert_close(value_and_gradients(project, x, kernel), expected)


@pytest.mark.parametrize("shape", [(1, 1, 2), (3, 35, 22), (2, 301, 256)])
def test_norms_gates_and_rotations_are_those_of_plain_jax(shape):
    assert not build_error("tokenwise")
    batch, tokens, width = shape
    rotation = rotation_at(jnp.asarray(positions_in((1, 1, tokens))), (0, 0, width), 100)

    def block(ops):
        def apply(x, scale, shift, shared):
            heads = ops.layer_norm(x, scale, shift, 1e-2)[:, :, None] * jnp.array([[1.0], [-2.0]]) + 0.3
            turned = ops.rotate_pairs(ops.rms_norm(heads, shared, 1e-2), *rotation)
            return ops.gated_sum(
                ops.layer_norm(turned[:, :, 0], shared, shared, 1e-2), shift, turned[:, :, 1]
            )

        return apply

    operands = 3 + normal(*shape), normal(batch, 1, width), normal(batch, 1, width) ** 2, normal(width)
    assert_close(*(value_and_gradients(block(ops), *operands) for ops in (NativeTokenwise(), Tokenwise())))
