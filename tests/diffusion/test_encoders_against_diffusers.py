"""Latents, pixels and encoded prompts equal those of diffusers' pipelines."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from maxtrain.diffusion.encoders.choice import autoencoder_for, identify_encoders, text_encoder_for
from maxtrain.diffusion.encoders.t5 import T5
from tests.diffusion.encoder_folders import FLUX_KEYS, WAN_KEYS, change_options, change_tensors, config_for

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("encoders")]

PROMPTS = [
    "a photo of the red cat",
    "",
    "the blue dog runs on a mat, " * 12,
    "  cat &amp;amp; dog\n\t&lt;3 ",
    "café 猫\uff0c\uff43\uff41\uff54 \u201cred\u201d Ã© 🙂",
    "a </s> cat <|endoftext|> dog",
]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=5e-5, rtol=0)


def random_pixels(*shape):
    return np.random.default_rng(0).uniform(-1, 1, (*shape, 3)).astype(np.float32)


def perturbed(model):
    import torch

    for weight in model.parameters():
        if weight.squeeze().ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def compare_image_vae(ours, vae, pixels):
    import torch

    shift = vae.config.shift_factor or 0
    mean = vae.encode(torch.tensor(pixels[:, 0]).permute(0, 3, 1, 2)).latent_dist.mean
    latents = (mean - shift) * vae.config.scaling_factor
    assert_close(ours.encode(pixels), latents[:, :, None])
    decoded = vae.decode(mean).sample.permute(0, 2, 3, 1)
    assert_close(ours.decode(latents[:, :, None].detach().numpy()), decoded[:, None])


def compare_video_vae(ours, vae, pixels):
    import torch

    mean = vae.encode(torch.tensor(pixels).permute(0, 4, 1, 2, 3)).latent_dist.mean
    centre = torch.tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
    spread = torch.tensor(vae.config.latents_std).view(-1, 1, 1, 1)
    latents = (mean - centre) / spread
    assert_close(ours.encode(pixels), latents)
    decoded = vae.decode(mean).sample.permute(0, 2, 3, 4, 1)
    assert_close(ours.decode(latents.detach().numpy()).clip(-1, 1), decoded)


def test_flux_autoencoder(flux):
    ours = autoencoder_for(config_for(FLUX_KEYS, flux.folder))
    compare_image_vae(ours, flux.pipeline.vae, random_pixels(2, 1, 10, 14))


@pytest.mark.parametrize("attention", [True, False])
def test_an_older_image_autoencoder_in_half_precision(tmp_path, attention):
    import diffusers
    import torch

    torch.manual_seed(0)
    widths = (6, 12, 9) if attention else (6,)
    vae = diffusers.AutoencoderKL(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        layers_per_block=1 if attention else 2,
        norm_num_groups=3,
        act_fn="silu" if attention else "gelu",
        mid_block_add_attention=attention,
    )
    perturbed(vae).half().save_pretrained(tmp_path / "vae")

    def with_old_names(tensors):
        for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
            tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
        return tensors

    change_tensors(tmp_path / "vae", with_old_names)
    config = config_for(FLUX_KEYS, tmp_path, latent_channels=4, vae_spatial_factor=2 ** (len(widths) - 1))
    compare_image_vae(autoencoder_for(config), vae.float(), random_pixels(1, 1, 12, 20))


@pytest.mark.parametrize("frames", [1, 5, 13])
def test_wan_autoencoder(wan, frames):
    ours = autoencoder_for(config_for(WAN_KEYS, wan.folder))
    compare_video_vae(ours, wan.pipeline.vae, random_pixels(2, frames, 24, 40))


def test_a_video_autoencoder_of_another_form(tmp_path, monkeypatch):
    import diffusers
    import torch
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock

    # diffusers passes the attention blocks of `attn_scales` a cache that they do not take.
    forward = WanAttentionBlock.forward
    monkeypatch.setattr(WanAttentionBlock, "forward", lambda self, x, **cache: forward(self, x))
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(
        base_dim=3,
        decoder_base_dim=5,
        dim_mult=[1, 3, 2],
        num_res_blocks=1,
        attn_scales=[0.5],
        temperal_downsample=[True, False],
    )
    perturbed(vae).save_pretrained(tmp_path / "vae")
    config = config_for(WAN_KEYS, tmp_path, latent_channels=16, vae_spatial_factor=4, vae_temporal_factor=2)
    compare_video_vae(autoencoder_for(config), vae, random_pixels(1, 9, 12, 20))


def compare_flux_text(pipeline, folder):
    ours = text_encoder_for(config_for(FLUX_KEYS, folder)).encode(PROMPTS, 23)
    text, pooled, _ = pipeline.encode_prompt(PROMPTS, max_sequence_length=23)
    assert_close(ours.text, text)
    assert_close(ours.pooled, pooled)


def test_flux_text(flux):
    compare_flux_text(flux.pipeline, flux.folder)


def test_wan_text(wan):
    ours = text_encoder_for(config_for(WAN_KEYS, wan.folder)).encode(PROMPTS, 23)
    text, _ = wan.pipeline.encode_prompt(PROMPTS, do_classifier_free_guidance=False, max_sequence_length=23)
    assert_close(ours.text, text)
    assert ours.pooled is None


def test_text_encoders_as_older_releases_saved_them(flux, tmp_path):
    """A whole T5 with a plain MLP, in bfloat16. CLIP has prefixed names, another EOS and another length."""
    import diffusers
    import torch
    import transformers

    folder = shutil.copytree(flux.folder, tmp_path / "flux", ignore=shutil.ignore_patterns("text_encoder_2"))
    torch.manual_seed(0)
    t5 = transformers.T5Config(vocab_size=90, d_model=28, d_kv=5, d_ff=9, num_layers=2, num_heads=2)
    whole_t5 = perturbed(transformers.T5ForConditionalGeneration(t5))
    whole_t5.bfloat16().save_pretrained(folder / "text_encoder_2")
    (folder / "tokenizer/tokenizer.json").unlink()
    change_options(folder / "tokenizer/tokenizer_config.json", model_max_length=30)
    change_options(folder / "tokenizer_2/tokenizer_config.json", padding_side="left", truncation_side="left")
    comma = flux.pipeline.tokenizer.convert_tokens_to_ids(",</w>")
    change_options(folder / "text_encoder/config.json", eos_token_id=comma, hidden_act="gelu")

    def with_old_names(tensors):
        tensors["embeddings.position_ids"] = np.arange(77)[None]
        return {"text_model." + name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}

    change_tensors(folder / "text_encoder", with_old_names)
    compare_flux_text(diffusers.FluxPipeline.from_pretrained(folder, dtype=torch.float32), folder)


def test_bfloat16_is_as_near_to_float32_as_in_transformers(wan):
    import copy

    ours = text_encoder_for(config_for(WAN_KEYS, wan.folder, dtype="bfloat16")).encode(PROMPTS, 23).text
    options = {"do_classifier_free_guidance": False, "max_sequence_length": 23}
    exact = wan.pipeline.encode_prompt(PROMPTS, **options)[0].detach().numpy()
    pipeline = copy.deepcopy(wan.pipeline)
    pipeline.text_encoder.bfloat16()
    theirs = pipeline.encode_prompt(PROMPTS, **options)[0].detach().float().numpy()
    least = float(ml_dtypes.finfo("bfloat16").eps) / 100
    assert least < np.abs(ours - exact).mean() < np.abs(theirs - exact).mean()


def test_position_buckets_on_every_edge():
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-600, 601)
    for buckets in (4, 6, 8, 12, 16, 20, 32, 33, 64):
        for distance in (18, 20, 27, 32, 64, 81, 100, 125, 128, 256, 512):
            t5 = T5(relative_attention_num_buckets=buckets, relative_attention_max_distance=distance)
            theirs = T5Attention._relative_position_bucket(torch.tensor(offsets), True, buckets, distance)
            np.testing.assert_array_equal(t5.buckets(offsets), theirs.numpy())


def test_a_pipeline_that_is_used_and_saved_again_is_the_same_one(flux, tmp_path):
    import diffusers

    pipeline = diffusers.FluxPipeline.from_pretrained(flux.folder)
    pipeline.encode_prompt("a cat", max_sequence_length=9)
    pipeline.save_pretrained(tmp_path, max_shard_size="20KB")
    assert identify_encoders(config_for(FLUX_KEYS, tmp_path)) == identify_encoders(
        config_for(FLUX_KEYS, flux.folder)
    )
