"""Adapters below the commands: their layers, their packed bases, and the step that trains them."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

from maxtrain.api import Spec
from maxtrain.checkpoints.sources import WeightSettings, weight_source
from maxtrain.config.building import adapter_for, blueprint_for, mesh_for
from maxtrain.errors import ConfigError
from maxtrain.layers.layout import without_layer_numbers
from maxtrain.layers.linear import Linear
from maxtrain.models.blueprint import Blueprint
from maxtrain.quant.packed import NF4_LEVELS, Packing
from tests.inference.support import unloaded
from tests.support import micro, train_step, unstacked

TOKENS = np.arange(1, 13, dtype=np.int32)[None]


def lora(lora=None, **keys):
    return micro(lora={"enable_lora": True, "lora_rank": 2, **(lora or {})}, **keys)


def blueprint_of(config):
    return blueprint_for(config, mesh_for(config))


def adapted_modules(config):
    names = [without_layer_numbers(name) for name in blueprint_of(config).shapes if name.endswith(".lora.a")]
    return {name.removeprefix("layers.").removesuffix(".lora.a") for name in names}


def rounded_in_a_loop(matrix, block, levels):
    rounded = np.zeros_like(matrix)
    for output in range(matrix.shape[1]):
        for start in range(0, len(matrix), block):
            values = matrix[start : start + block, output]
            largest = abs(values).max()
            for index, value in enumerate(values):
                level = min(levels, key=lambda level: abs(level * largest - value))
                rounded[start + index, output] = level * largest
    return rounded


@pytest.mark.parametrize(
    ("qtype", "tile", "inputs", "shards", "block"),
    [("nf4", 0, 128, 1, 64), ("nf4", 0, 75, 3, 64), ("int8", 0, 70, 2, 70), ("int8", 16, 40, 1, 16)],
)
def test_packing_rounds_each_block_as_a_plain_loop_does(qtype, tile, inputs, shards, block):
    matrix = np.random.default_rng(inputs).standard_normal((inputs, 3), np.float32)
    matrix[:block, 0] = 0
    packing = Packing.for_matrix(qtype, tile, inputs, shards)
    codes, scales = jax.jit(packing.pack)(matrix)
    slices = zip(np.split(np.asarray(codes), shards), np.split(np.asarray(scales), shards), strict=True)
    widened = np.concatenate([jax.jit(packing.widen)(*own) for own in slices])
    levels = NF4_LEVELS if qtype == "nf4" else np.arange(-127, 128) / 127
    np.testing.assert_allclose(widened, rounded_in_a_loop(matrix, block, levels), atol=1e-6)
    if inputs == 128:
        assert 8 * (codes.nbytes + scales.nbytes) / matrix.size == 4.5


def test_the_nf4_levels_are_quantiles_of_a_normal_distribution():
    from statistics import NormalDist

    def quantiles(count):
        return [NormalDist().inv_cdf(share) for share in np.linspace(0.9677083, 0.5, count + 1)[:-1]]

    levels = np.sort([*quantiles(8), 0, *np.negative(quantiles(7))])
    np.testing.assert_allclose(NF4_LEVELS, levels / levels.max(), atol=1e-6)


def test_the_pattern_takes_our_names_and_maxtexts_and_must_match():
    def chosen(pattern, **keys):
        return adapted_modules(lora({"lora_module_path": pattern}, **keys))

    latent = {f"attention.{name}" for name in ("query", "kv_down", "kv_up", "out")}
    mlps = {f"{block}.{name}" for block in ("mlp", "moe") for name in ("gate", "up", "down")}
    assert chosen("", model_name="deepseek2-16b") == latent | mlps
    assert chosen("decoder/layers/.*(self_attention/(query|qkv_proj)|mlp/wi_0)$") == {
        "attention.query",
        "mlp.gate",
    }
    assert chosen("value$|mlp.up") == {"attention.value", "mlp.up"}
    with pytest.raises(ConfigError, match=r"no module matches 'q_proj'.*layers.attention.query"):
        chosen("q_proj")


def test_rank_and_alpha_have_the_defaults_of_peft():
    assert lora({"lora_rank": 0}).lora.lora_rank == lora({"lora_rank": 0}).lora.lora_alpha == 8
    assert adapter_for(lora({"lora_rank": 16})).scale == 1


def test_a_fresh_adapter_leaves_the_base_as_it_was_and_ignores_scanning():
    scanned = blueprint_of(lora())
    names = ["head", *(name for name in scanned.shapes if "mlp.down" in name)]
    weights = unstacked(jax.device_get(scanned.initialize(0, names)))
    base = unstacked(
        jax.device_get(scanned.base.initialize(0, [name for name in names if "lora" not in name]))
    )
    jax.tree.map(np.testing.assert_array_equal, base, {name: weights[name] for name in base})
    a = "layers.1.mlp.down.lora.a"
    np.testing.assert_array_equal(blueprint_of(lora(scan_layers=False)).initialize(0, [a])[a], weights[a])
    assert 0.9 < abs(weights[a]).max() * 48**0.5 <= 1 and not weights["layers.1.mlp.down.lora.b"].any()
    assert (weights[a] != weights["layers.0.mlp.down.lora.a"]).all()


def test_a_model_that_is_no_language_model_gets_an_adapter_too():
    class Projection(Spec):
        def build(self, run, rngs):
            return nnx.Sequential(Linear((6, 4), ("embed", "mlp"), run, rngs))

    config = lora({"lora_alpha": 6})
    blueprint = Blueprint(Projection(), blueprint_of(micro()).run, adapter_for(config))
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal(x.shape, np.float32) for name, x in blueprint.shapes.items()}
    kernel, a, b = weights.values()
    x = random.standard_normal((1, 5, 6), np.float32)
    np.testing.assert_allclose(blueprint.bind(weights)(x), x @ (kernel + 3 * a @ b), atol=1e-4)


def test_only_the_adapter_has_moments_and_they_are_float32():
    step = train_step(lora({"lora_weight_qtype": "int8"}, weight_dtype="bfloat16", opt_type="muon"))
    state = step.state_shapes
    assert all(".lora." in name for name in [*state.trained, *state.optimizer])
    assert {str(x.dtype) for x in jax.tree.leaves([state.trained, state.optimizer])} == {"float32"}
    assert state.frozen["embedding"].dtype == "bfloat16"
    assert not any(name.endswith("kernel") for name in state.frozen)


def test_a_frozen_matrix_counts_two_matmuls_and_not_three():
    blueprint = blueprint_of(lora())
    entries = sum(x.size for name, x in blueprint.shapes.items() if name.endswith(("kernel", "head")))
    saved = blueprint.base.training_flops((16,)) - blueprint.training_flops((16,))
    assert saved == pytest.approx(2 * entries * 16, rel=0.02)


def test_the_step_multiplies_out_no_gradient_of_the_base_and_keeps_no_wide_stack():
    sizes = {"base_num_decoder_layers": 3, "base_mlp_dim": 56, "remat_policy": "none"}
    program = train_step(lora({"lora_weight_qtype": "nf4"}, **sizes)).lower().as_text()
    results = re.findall(r"dot_general .*-> tensor<(\d+)x(\d+)xf32>", program)
    products = {tuple(sorted(map(int, shape))) for shape in results}
    assert {(2, 32), (2, 56)} <= products and (32, 56) not in products
    assert "3x16x56xui8" in program and not re.search(r"3x(32x56|56x32|16x2x56)x", program)


@pytest.mark.slow
def test_an_engine_takes_the_weights_in_training_and_compiles_nothing_for_later_ones(caplog):
    config = lora({"lora_weight_qtype": "nf4", "lora_alpha": 3, "lora_module_path": "value|mlp.up"})
    blueprint = blueprint_of(config)
    weights = weight_source(WeightSettings.of(config)).read(blueprint)
    engine = unloaded(config, slots=1, length=16)
    engine.load(weights)
    _, before = engine.prefill(TOKENS[0].tolist())

    random = np.random.default_rng(0)
    for name, x in weights.items():
        if name.endswith("lora.b"):
            weights[name] = jax.device_put(0.1 * random.standard_normal(x.shape, np.float32), x.sharding)
    with jax.log_compiles():
        engine.load(weights)
        _, after = engine.prefill(TOKENS[0].tolist())
    assert "Compiling" not in caplog.text
    assert abs(after.logits - before.logits).max() > 0.01
    np.testing.assert_allclose(after.logits[0], blueprint.bind(weights)(TOKENS)[0, -1], atol=1e-4)


def test_a_pattern_for_attention_leaves_the_router_alone():
    keys = {"lora.enable_lora": True, "lora.lora_module_path": "query|out"}
    trained = train_step(micro(model_name="mixtral-8x7b", **keys)).state_shapes.trained
    assert {name.split(".")[3] for name in trained} == {"query", "out"}
