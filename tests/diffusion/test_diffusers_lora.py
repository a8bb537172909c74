"""diffusers' LoRA files, in both directions."""

import copy

import numpy as np
import pytest
import safetensors.numpy

from maxtrain import load_model, save_model
from maxtrain.errors import CheckpointError, ConfigError
from maxtrain.export_hf import export_hf
from maxtrain.models.blueprint import weights_of
from tests.diffusion.folders import configure, random_inputs, their_prediction

TINY = {"model_name": "wan2.1-1.3b", "tiny": True, "text_dim": 12}
QUERY = "transformer.blocks.0.attn1.to_q"


def with_lora(pipeline, path):
    other = type(pipeline)(**pipeline.components | {"transformer": copy.deepcopy(pipeline.transformer)})
    other.load_lora_weights(path)
    return other.transformer


@pytest.mark.torch
@pytest.mark.parametrize(
    ("family", "modules", "has_options"),
    [
        ("flux", ["to_q", "add_k_proj", "proj_out", "norm1.linear", "transformer_blocks.1.ff.net.2"], True),
        ("flux", ["to_q", "x_embedder"], False),
        ("wan", ["to_q", "to_out.0", "ffn.net.0.proj", "patch_embedding"], True),
    ],
)
def test_their_file_gives_their_prediction(request, tmp_path, family, modules, has_options):
    import peft

    pipeline, folder = request.getfixturevalue(family)
    transformer = copy.deepcopy(pipeline.transformer)
    options = peft.LoraConfig(
        r=3, lora_alpha=7, rank_pattern={"to_q": 5}, target_modules=modules, init_lora_weights=False
    )
    transformer.add_adapter(options)
    metadata = {"transformer_lora_adapter_metadata": options.to_dict()} if has_options else {}
    pipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(transformer), **metadata)

    config = configure(hf_model=folder, **{"lora.lora_restore_path": tmp_path})
    inputs = random_inputs(config)
    expected = their_prediction(with_lora(pipeline, tmp_path), inputs)
    np.testing.assert_allclose(load_model(config)(**inputs), expected, atol=5e-4)
    assert np.abs(their_prediction(pipeline.transformer, inputs) - expected).max() > 0.05


@pytest.mark.torch
@pytest.mark.parametrize(("family", "modules"), [("flux", ""), ("wan", "to_v|patches_in|time_proj")])
def test_our_adapter_gives_our_prediction_there_alone_and_merged(request, tmp_path, family, modules):
    pipeline, folder = request.getfixturevalue(family)
    lora = {"enable_lora": True, "lora_rank": 3, "lora_alpha": 7.5, "lora_module_path": modules}
    config = configure(hf_model=folder, lora=lora)
    random = np.random.default_rng(0)
    weights = {
        name: x + 0.05 * random.standard_normal(x.shape, np.float32) if name.endswith("lora.b") else x
        for name, x in weights_of(load_model(config)).items()
    }
    save_model(weights, config, tmp_path / "ours")
    saved = {"load_parameters_path": tmp_path / "ours"}
    export_hf(configure(**saved, export_dir=tmp_path / "lora", export_adapter=True))
    export_hf(configure(**saved, export_dir=tmp_path / "merged"))

    inputs = random_inputs(config)
    expected = load_model(configure(**saved))(**inputs)
    merged = type(pipeline.transformer).from_pretrained(tmp_path / "merged", subfolder="transformer")
    for transformer in with_lora(pipeline, tmp_path / "lora"), merged:
        np.testing.assert_allclose(their_prediction(transformer, inputs), expected, atol=5e-4)
    assert np.abs(their_prediction(pipeline.transformer, inputs) - expected).max() > 0.05


def lora_file(path, module=QUERY, inputs=128, **others):
    factors = {
        f"{module}.lora_A.weight": np.ones((2, inputs), "f"),
        f"{module}.lora_B.weight": np.ones((128, 2), "f"),
    }
    safetensors.numpy.save_file(factors | others, path / "style.safetensors")
    return configure(**TINY, **{"lora.lora_restore_path": path / "style.safetensors"})


def test_a_file_of_any_name_brings_its_rank_and_an_alpha_beside_the_factors(tmp_path):
    lora = lora_file(tmp_path, **{f"{QUERY}.alpha": np.array(5, "f")}).lora
    assert (lora.enable_lora, lora.lora_rank, lora.lora_alpha) == (True, 2, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": "transformer.blocks.0.attn.add_q_proj"}, "add_q_proj.lora_A.weight has no place"),
        ({"module": "transformer.blocks.7.attn1.to_q"}, "blocks.7.attn1.to_q.lora_A.weight has no place"),
        ({"inputs": 64}, r"has shape \(2, 64\), not \(2, 128\)"),
        ({"module": "text_encoder.q_proj"}, "also adapts a text encoder"),
        ({"module": "lora_unet_blocks_0_self_attn_q"}, "another trainer's names"),
        ({f"{QUERY}.lora_magnitude_vector": np.ones(128, "f")}, "magnitude_vector is no part of"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        load_model(lora_file(tmp_path, **change))


def test_an_export_refuses_what_diffusers_cannot_build_and_a_folder_of_other_things(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot have base_mlp_dim=100 \(it has 512\)"):
        export_hf(configure(model_name="flux-dev", tiny=True, base_mlp_dim=100, export_dir=tmp_path))
    (tmp_path / "vae").mkdir()
    with pytest.raises(CheckpointError, match="holds vae, but no WanTransformer3DModel to replace"):
        export_hf(configure(**TINY, export_dir=tmp_path))
