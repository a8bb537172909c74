"""The bundled configs of FLUX and WAN, `tiny=true`, and the keys that do not go with a model."""

import re

import pytest

from maxtrain import decode, inference_microbenchmark
from maxtrain.config import diffusion
from maxtrain.config.building import blueprint_for, mesh_for
from maxtrain.config.published import CONFIGS, HUB_NAMES
from maxtrain.data.latents.format import LatentFormat
from maxtrain.errors import ConfigError
from maxtrain.models.registry import model_spec
from maxtrain.train import train
from maxtrain.training.schedule import Schedule
from tests.config.support import notices, parse, refusal, write

# As diffusers counts them.
PARAMETERS = {
    "flux-dev": 11_901_408_320,
    "flux-schnell": 11_891_178_560,
    "wan2.1-1.3b": 1_418_996_800,
    "wan2.1-14b": 14_288_491_584,
}
CLIP_720P = "height=720 width=1280"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("maxtrain.checkpoints.huggingface.files.ModelFiles._download", pytest.fail)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_preset_has_the_parameters_that_diffusers_counts(name):
    config = parse(model_name=name)
    assert blueprint_for(config, mesh_for(config)).parameters == PARAMETERS[name]


@pytest.mark.parametrize(
    ("line", "batch", "tflops"),
    [
        ("model_name=flux-dev resolution=512", 1, "64.508"),
        ("model_name=flux-dev", 1, "223.154"),
        (f"model_name=wan2.1-1.3b {CLIP_720P} num_frames=85", 1, "4085.797"),
        (f"model_name=wan2.1-14b {CLIP_720P} num_frames=85", 1, "21205.390"),
        (f"model_name=wan2.1-14b {CLIP_720P} num_frames=81", 0.25, "4893.272"),
    ],
)
def test_a_step_has_the_tflops_that_maxdiffusion_reports(line, batch, tflops):
    config = parse(*line.split())
    forward = model_spec(config).flops(LatentFormat(config).token_shape)
    assert f"{3 * batch * forward / 1e12:.3f}" == tflops


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_names_published_weights_and_tiny_makes_fresh_ones(name):
    full = parse(CONFIGS[name], "dry_run=true")
    assert (full.hf_model, full.encoders_path) == (HUB_NAMES[name], HUB_NAMES[name])
    assert model_spec(full) == model_spec(parse(model_name=name))
    assert notices(CONFIGS[name], "dry_run=true", "dataset_type=synthetic") == []

    tiny = parse(CONFIGS[name], "tiny=true")
    assert (tiny.model_name, tiny.hf_model, tiny.encoders_path) == (name, "", "")
    assert (tiny.base_emb_dim, tiny.guidance_embeds) == (128, full.guidance_embeds)
    assert LatentFormat(tiny).token_shape[0] <= 48 and tiny.steps <= 200


def test_a_dry_run_of_published_weights_downloads_nothing(capsys):
    train(parse("base_wan_1_3b.yml", "dry_run=true", "dataset_type=synthetic"))
    printed = capsys.readouterr().out
    assert "from Wan-AI/Wan2.1-T2V-1.3B-Diffusers" in printed
    assert "1 clip of 81 frames of 832 x 480 (32760 tokens)" in printed


def test_the_rate_warms_up_and_then_stays():
    schedule = Schedule.of(parse("base_flux_dev.yml", "hf_model=", "steps=20", "learning_rate=1"))
    assert [schedule(step) for step in range(20)] == pytest.approx([0, 0.5] + [1] * 18)


def test_tiny_never_lengthens_a_run_or_enlarges_a_picture(tmp_path):
    mine = write(tmp_path / "mine.yml", "base_config: base_wan_1_3b.yml\nsteps: 7\nheight: 16\nwidth: 48")
    config = parse(mine, "tiny=true")
    assert (config.steps, config.height, config.width) == (7, 16, 48)


def test_tiny_sizes_are_whole_tokens_of_any_autoencoder():
    config = parse("model_name=wan2.1-1.3b", "tiny=true", "vae_spatial_factor=6", "patch_size=[1,2,3]")
    assert config.resolution % 36 == 0


@pytest.mark.parametrize(
    ("setting", "off", "on"),
    [
        ("vocab_size=8", "flux-dev", "llama2-7b"),
        ("num_experts=8", "flux-dev", "llama2-7b"),
        ("z_loss_multiplier=1", "flux-dev", "llama2-7b"),
        ("max_target_length=8", "wan2.1-14b", "llama2-7b"),
        ("max_segments_per_seq=8", "flux-dev", "llama2-7b"),
        ("decode_sampling_temperature=2", "flux-dev", "llama2-7b"),
        ("resolution=64", "llama2-7b", "flux-dev"),
        ("vae_spatial_factor=4", "llama2-7b", "flux-dev"),
        ("num_inference_steps=3", "llama2-7b", "flux-dev"),
        ("num_single_layers=3", "wan2.1-14b", "flux-dev"),
        ("prompt_2=a", "wan2.1-14b", "flux-dev"),
        ("training_guidance_scale=1", "flux-schnell", "flux-dev"),
        ("guidance_scale=2", "flux-schnell", "wan2.1-14b"),
        ("flow_shift=2", "flux-dev", "wan2.1-14b"),
        ("logit_mean=1", "flux-dev", "flux-dev noise_distribution=logit_normal"),
    ],
)
def test_a_key_gets_a_notice_only_beside_a_model_that_does_not_use_it(setting, off, on):
    (notice,) = notices(setting, f"model_name={off}")
    assert re.fullmatch(f"These keys have no effect .+: {setting.partition('=')[0]}\\.", notice)
    assert notices(setting, *f"model_name={on}".split()) == []


def test_training_says_that_the_two_guidance_scales_are_apart():
    def said(*line):
        return list(diffusion.training_notices(parse(*line)))

    assert "training_guidance_scale=3.5" in said("model_name=flux-dev", "guidance_scale=1")[0]
    assert said("model_name=flux-dev", "guidance_scale=1", "training_guidance_scale=1") == []
    assert said("model_name=wan2.1-14b", "guidance_scale=1") == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("model_name=flux-dev use_dpo=true", "objective=dpo needs a language model"),
        ("rl.yml model_name=flux-dev tiny=true", "objective=grpo needs a language model"),
        ("sft.yml model_name=wan2.1-14b", "use_sft=true needs a language model"),
        ("model_name=flux-dev tasks=hellaswag", "tasks needs a language model"),
        ("objective=flow_matching", "trains a diffusion model"),
        ("model_name=flux-dev timesteps_list=[]", "at least one noise level"),
        ("model_name=flux-dev shift_token_range=[256,256]", "the smaller first"),
        ("model_name=flux-dev shift_token_range=[256]", "two numbers"),
        ("model_name=flux-dev num_frames=5", "num_frames must be 1"),
    ],
)
def test_what_cannot_apply_is_refused(line, words):
    assert words in refusal(*line.split())


@pytest.mark.parametrize("command", [decode.decode, inference_microbenchmark.run_benchmarks])
def test_a_command_for_text_points_to_generate(command):
    with pytest.raises(ConfigError, match="maxtrain generate"):
        command(parse("base_flux_dev.yml", "tiny=true"))
