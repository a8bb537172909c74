import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtrain.layers.expert_rounds import in_rounds

OWN, DEVICES = 2, 4


def every_choice(matrices, x, chosen, weights):
    shares = jnp.einsum("...k,...ke->...e", weights, jax.nn.one_hot(chosen, OWN))
    return jnp.einsum("...e,...eo->...o", shares, jnp.tanh(jnp.einsum("...i,eio->...eo", x, matrices)))


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradients(function, chosen, *inputs):
    y, pullback = jax.vjp(lambda matrices, x, weights: function(matrices, x, chosen, weights), *inputs)
    return y, *pullback(jnp.cos(y))


IN_ROUNDS = functools.partial(in_rounds, every_choice, DEVICES, OWN)


@pytest.mark.parametrize("choices", [(-4, 4), (0, 2), (2, 8)], ids=["balanced", "all its own", "none"])
def test_rounds_give_every_choice_its_result_however_uneven_the_routing(choices):
    random = np.random.default_rng(0)
    chosen = random.integers(*choices, (3, 7, 2))
    inputs = [random.standard_normal(shape, np.float32) for shape in [(OWN, 5, 5), (3, 7, 5), (3, 7, 2)]]
    results = [value_and_gradients(function, chosen, *inputs) for function in (IN_ROUNDS, every_choice)]
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
