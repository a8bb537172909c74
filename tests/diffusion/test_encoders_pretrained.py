"""Pretrained encoders, without PyTorch: their sizes, their memory, their identity and what they refuse."""

import dataclasses
import gc
import json
import math
import random
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtrain.diffusion.encoders import layers
from maxtrain.diffusion.encoders.choice import autoencoder_for, identify_encoders, text_encoder_for
from maxtrain.diffusion.encoders.clip import Clip
from maxtrain.diffusion.encoders.image_vae import ImageVae
from maxtrain.diffusion.encoders.prompts import clean_for_wan
from maxtrain.diffusion.encoders.t5 import T5, Umt5
from maxtrain.diffusion.encoders.vae import run_piece
from maxtrain.diffusion.encoders.video_vae import VideoVae
from maxtrain.errors import CheckpointError, ConfigError, MaxtrainError
from tests.diffusion import encoder_folders
from tests.diffusion.encoder_folders import FLUX_KEYS, WAN_KEYS, change_options, change_tensors, config_for
from tests.support import run_on_devices

KEYS = {"flux": FLUX_KEYS, "wan": WAN_KEYS}
XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
FLUX_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "latent_channels": 16,
    "layers_per_block": 2,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "eos_token_id": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    return {"flux": encoder_folders.write_flux(root / "flux"), "wan": encoder_folders.write_wan(root / "wan")}


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda family: shutil.copytree(folders[family], tmp_path / family)


@pytest.mark.parametrize(
    ("kind", "options", "parameters"),
    [
        (ImageVae, FLUX_VAE, 83_819_683),
        (VideoVae, {}, 126_892_531),
        (T5, XXL, 4_762_310_656),
        (Umt5, XXL | {"vocab_size": 256384}, 5_680_910_336),
        (Clip, CLIP_L, 123_060_480),
    ],
)
def test_the_published_encoders_have_their_published_sizes(kind, options, parameters):
    shapes = kind.read(options, "config.json").shapes()
    assert sum(map(math.prod, shapes.values())) == parameters


def test_a_clip_of_any_length_takes_two_programs(copy_of):
    """Its frames also depend on no later ones, and on no other clip."""
    folder = copy_of("wan")
    shutil.rmtree(folder / "vae")
    options = {"base_dim": 2, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [True]}
    encoder_folders.write_part(folder / "vae", VideoVae, {"_class_name": "AutoencoderKLWan", **options})
    keys = {"latent_channels": 16, "vae_spatial_factor": 2, "vae_temporal_factor": 2}
    autoencoder = autoencoder_for(config_for(WAN_KEYS, folder, **keys))
    latents = np.random.default_rng(0).standard_normal((2, 16, 6, 2, 3))
    programs = run_piece._cache_size()
    pixels = autoencoder.decode(latents)
    assert pixels.shape == (2, 11, 4, 6, 3)
    np.testing.assert_array_equal(autoencoder.decode(latents[1:, :, :3]), pixels[1:, :5])
    assert run_piece._cache_size() == programs + 2
    with pytest.raises(ValueError, match="4 frames are not one more than a multiple of 2"):
        autoencoder.encode(pixels[:, :4])


def test_attention_in_groups_equals_plain_attention(monkeypatch):
    monkeypatch.setattr(layers, "_MOST_SCORES", 4 * 15)
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 3, 5, 6), np.float32)
    scores = np.exp(np.einsum("fyxc,fijc->fyxij", query, key) / np.sqrt(6))
    expected = np.einsum("fyxij,fijc->fyxc", scores / scores.sum((3, 4), keepdims=True), value)
    np.testing.assert_allclose(jax.jit(layers.attend_within_frames)(query, key, value), expected, atol=1e-5)


def test_attention_of_a_large_picture_holds_few_of_its_scores():
    x = jax.ShapeDtypeStruct((1, 256, 256, 512), jnp.float32)  # of 2048 by 2048 pixels: 16 GiB of scores
    compiled = jax.jit(layers.attend_within_frames).lower(x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


def test_weights_are_held_in_dtype_and_freed_with_their_encoder(folders):
    def held():
        gc.collect()
        arrays = jax.live_arrays()
        return sum(array.size for array in arrays if array.dtype == jnp.bfloat16), len(arrays)

    halves, arrays = held()
    encoder = text_encoder_for(config_for(WAN_KEYS, folders["wan"], dtype="bfloat16"))
    assert held()[0] - halves == 2 * (4 + 3) * 28 * 8  # 2 blocks of 7 matrices
    text = encoder.encode(["a cat", "a&#32;cat\n", ""], 9).text
    del encoder
    assert held() == (halves, arrays)
    np.testing.assert_array_equal(text[1], text[0])
    assert text[2].any(axis=-1).tolist() == [True] + [False] * 8  # EOS alone


def test_flux_says_once_what_each_encoder_cuts(folders, caplog):
    encoder = text_encoder_for(config_for(FLUX_KEYS, folders["flux"]))
    caplog.clear()
    text, pooled = encoder.encode(["a " * 75, "a " * 76, "a " * 90, "ab\udc80"], 9)
    first, second = (record.getMessage() for record in caplog.records)
    assert "max_sequence_length keeps only 9" in first
    assert "has 78 tokens, and CLIP, which gives the pooled vector, reads only 77" in second
    np.testing.assert_array_equal(text[2], text[0])
    np.testing.assert_array_equal(pooled[2], pooled[0])
    assert not np.allclose(pooled[3], pooled[0])


@pytest.mark.slow
def test_they_run_under_a_mesh_and_import_no_pytorch(folders):
    run_on_devices(
        2,
        f"""
import sys, numpy as np
from maxtrain.diffusion.encoders.choice import autoencoder_for, text_encoder_for
from tests.diffusion.encoder_folders import WAN_KEYS, FLUX_KEYS, config_for
with jax.set_mesh(jax.make_mesh((2,), ("data",))):
    text = text_encoder_for(config_for(WAN_KEYS, {str(folders["wan"])!r})).encode(["a cat"], 9).text
    autoencoder = autoencoder_for(config_for(FLUX_KEYS, {str(folders["flux"])!r}))
    latents = autoencoder.encode(np.ones((1, 1, 4, 6, 3)))
assert text.shape == (1, 9, 28) and latents.shape == (1, 3, 1, 2, 3)
assert {{device.id for array in jax.live_arrays() for device in array.devices()}} == {{0}}
assert "torch" not in sys.modules
""",
    )


def test_without_ftfy_a_prompt_that_it_might_mend_is_named(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ftfy", None)
    assert clean_for_wan(" a &amp;lt;\t b ") == "a < b"
    assert not caplog.records
    assert clean_for_wan("猫\uff0c狗") == "猫\uff0c狗"
    assert "maxtrain[diffusion]" in caplog.text


def nudged(name):
    def change(tensors):
        tensor = tensors[name].copy()
        tensor.flat[-1] += 1e-3
        return tensors | {name: tensor}

    return change


def test_identity_follows_weights_options_and_vocabulary_but_not_the_place(folders, copy_of):
    folder = copy_of("flux")
    config = config_for(FLUX_KEYS, folder)
    last = identify_encoders(config_for(FLUX_KEYS, folders["flux"], dtype="bfloat16"))

    def changed():
        nonlocal last
        before, last = last, identify_encoders(config)
        return [name for name in last if last[name] != before[name]]

    change_options(folder / "vae/config.json", _name_or_path="elsewhere", act_fn="silu")
    assert changed() == []
    change_options(folder / "vae/config.json", scaling_factor=0.5)
    assert changed() == ["autoencoder"]
    change_tensors(folder / "vae", nudged("encoder.conv_in.weight"))
    assert changed() == ["autoencoder"]
    change_tensors(folder / "text_encoder", nudged("final_layer_norm.bias"))
    assert changed() == ["text_encoder"]
    change_tensors(folder / "text_encoder_2", nudged("encoder.embed_tokens.weight"))
    assert changed() == ["text_encoder"]
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    assert changed() == ["text_encoder"]


@pytest.mark.parametrize(
    ("family", "part", "options", "message"),
    [
        ("wan", "vae", {"is_residual": True, "patch_size": 2}, "is_residual=true, .*false; patch_size=2"),
        ("wan", "vae", {"latents_std": [1.0]}, "must each have z_dim=5 entries"),
        ("wan", "vae", {"temperal_downsample": [True]}, "one entry fewer than dim_mult"),
        ("wan", "vae", {"_class_name": "AutoencoderTiny"}, "_class_name=AutoencoderTiny, where"),
        ("wan", "text_encoder", {"feed_forward_proj": "gated-snake"}, "feed_forward_proj=gated-snake"),
        ("wan", "text_encoder", {"quantization_config": {}}, "quantization_config={}, which must be null"),
        ("wan", "text_encoder", {"num_layers": 1}, r"encoder\.block\.1\..* is not expected"),
        ("wan", "text_encoder", {"num_layers": 3}, r"encoder\.block\.2\..* is missing"),
        ("flux", "vae", {"up_block_types": ["AttnUpDecoderBlock2D"]}, "up_block_types=.*AttnUpDecoder"),
        ("flux", "vae", {"norm_num_groups": 3}, "norm_num_groups=3 must divide"),
        ("flux", "text_encoder", {"hidden_act": "snake"}, 'hidden_act="snake", which must be "gelu" or'),
        (
            "flux",
            "text_encoder",
            {"intermediate_size": 9},
            r"fc1.weight has shape \[8, 20\], and not \[9, 20\]",
        ),
    ],
)
def test_what_cannot_be_computed_is_named(copy_of, family, part, options, message):
    folder = copy_of(family)
    change_options(folder / part / "config.json", **options)
    with pytest.raises(CheckpointError, match=message) as raised:
        identify_encoders(config_for(KEYS[family], folder))
    assert str(folder / part) in str(raised.value)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("flux", "latent_channels", 16),
        ("flux", "vae_spatial_factor", 8),
        ("flux", "pooled_text_dim", 768),
        ("wan", "text_dim", 4096),
        ("wan", "vae_temporal_factor", 2),
    ],
)
def test_encoders_of_other_sizes_are_refused(folders, family, key, value):
    with pytest.raises(ConfigError, match=rf"{key}={value} does not suit .* needs {key}=\d"):
        identify_encoders(config_for(KEYS[family], folders[family], **{key: value}))


def test_the_other_family_and_a_wrong_path_are_refused(folders):
    with pytest.raises(
        CheckpointError, match="model_type=clip_text_model, where this model needs t5 or umt5"
    ):
        text_encoder_for(config_for(WAN_KEYS, folders["flux"]))
    with pytest.raises(CheckpointError, match=r"^encoders_path=/no/such/folder does not exist"):
        autoencoder_for(config_for(WAN_KEYS, "/no/such/folder"))


def test_quantized_weights_are_refused(copy_of):
    folder = copy_of("flux")
    change_tensors(folder / "vae", lambda tensors: tensors | {"quant_conv.bias": np.zeros(6, np.uint8)})
    with pytest.raises(CheckpointError, match=r"quant_conv\.bias is of type uint8"):
        autoencoder_for(config_for(FLUX_KEYS, folder))


def test_a_tokenizer_that_does_not_fit_is_named(copy_of):
    folder = copy_of("wan")
    config = config_for(WAN_KEYS, folder)
    with pytest.raises(CheckpointError, match=r"gives the id \d+ .* vocab_size=40"):
        text_encoder_for(config).encode(["<extra_id_0>"], 9)
    (folder / "tokenizer/spiece.model").unlink()
    with pytest.raises(CheckpointError, match="holds no tokenizer"):
        text_encoder_for(config)


@pytest.mark.parametrize("kind", [ImageVae, VideoVae, T5, Clip])
def test_any_options_are_read_or_refused_by_name(kind):
    generator = random.Random(0)
    atoms = [None, True, False, 0, 1, 2, 3, -1, 0.5, math.nan, "", "relu", "gated-silu", {}]
    values = [*atoms, [], *([atom] for atom in atoms), [1, 2], [[1]]]
    names = [field.name for field in dataclasses.fields(kind)]
    accepted = 0
    for _ in range(400):
        name = generator.choice(names)
        options = json.loads(json.dumps({name: generator.choice(values)}))
        try:
            architecture = kind.read(options, "some.json")
        except MaxtrainError as error:
            assert "some.json" in str(error) and name in str(error)
        else:
            accepted += 1
            assert {architecture} == {kind.read(options, "other.json")}
            assert json.dumps(getattr(architecture, name)) == json.dumps(options[name])
    assert 0 < accepted < 200
