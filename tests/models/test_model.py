import jax
import numpy as np
import pytest
from flax import nnx

from maxtrain import linen_model, load_model
from maxtrain.layers.layout import Layout, find_cycle
from tests.support import ROOT, micro, train_step

TOKENS = np.random.default_rng(0).integers(0, 300, (2, 16))


@pytest.mark.parametrize(
    ("layers", "layout"),
    [("aaaa", (0, 1, 4)), ("abbb", (1, 1, 3)), ("aabaabaa", (0, 3, 2)), ("abc", (0, 0, 0)), ("a", (0, 0, 0))],
)
def test_a_stack_is_cut_into_a_prefix_a_cycle_and_a_tail(layers, layout):
    assert find_cycle(layers) == Layout(len(layers), *layout)


def test_the_scanned_program_does_not_grow_with_depth():
    lines = [train_step(micro(base_num_decoder_layers=n)).lower().as_text().count("\n") for n in (4, 64)]
    assert lines[0] == lines[1]


def test_a_packed_document_gets_the_logits_that_it_gets_alone():
    model = load_model(micro(model_name="mixtral-8x7b"))
    packed = model(TOKENS, segment_ids=np.array([[1] * 5 + [2] * 9 + [0] * 2] * 2))
    assert isinstance(model, nnx.Module)
    assert packed.shape == (2, 16, 300)
    np.testing.assert_allclose(packed[:, 5:14], model(TOKENS[:, 5:14]), atol=1e-5)


@pytest.mark.parametrize("quantization", ["", pytest.param("fp8", marks=pytest.mark.slow)])
def test_the_linen_module_has_the_nnx_models_logits_and_gradients(quantization):
    config = micro(model_name="mixtral-8x7b", quantization=quantization)
    linen, model = linen_model(config), load_model(config)
    fresh = jax.jit(linen.init)(jax.random.key(0), TOKENS)
    params = nnx.to_pure_dict(nnx.state(model))
    assert jax.tree.map(np.shape, fresh) == {"params": jax.tree.map(np.shape, params)}

    ours = jax.jit(jax.value_and_grad(lambda params: linen.apply({"params": params}, TOKENS).var()))(params)
    value, gradients = nnx.jit(nnx.value_and_grad(lambda model: model(TOKENS).var()))(model)
    expected = value, nnx.to_pure_dict(gradients)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), ours, expected)
    assert all(np.any(x) for x in jax.tree.leaves(ours))


@pytest.mark.slow
def test_the_linen_example_learns():
    import runpy

    losses = runpy.run_path(str(ROOT / "examples/linen.py"))["main"]()
    assert losses[-1] < losses[0] / 2
