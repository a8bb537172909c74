"""Final pixels against diffusers' pipelines, from the same folder and noise."""

import numpy as np
import pytest

from maxtrain import pyconfig
from maxtrain.generate import generate
from tests.diffusion import pipelines

pytestmark = pytest.mark.torch

ARGUMENTS = {"prompt": "a red cat on the mat", "num_inference_steps": 4, "max_sequence_length": 11}
PICTURE = {"height": 12, "width": 20}
CLIP = {"height": 16, "width": 48, "num_frames": 9, "negative_prompt": "a blue dog"}


def check(pipeline, folder, scratch, noise_shape, per_prompt=None, **arguments):
    import torch

    noise = np.random.default_rng(0).standard_normal(noise_shape, np.float32)
    np.save(scratch / "noise.npy", noise)
    arguments = ARGUMENTS | arguments
    (expected,) = pipeline(
        latents=torch.tensor(noise), output_type="np", return_dict=False, **arguments, **per_prompt or {}
    )
    files = {
        "hf_model": folder,
        "initial_noise_file": scratch / "noise.npy",
        "output_file": scratch / "x.npy",
    }
    generate(pyconfig.initialize(["test", "base.yml"], dtype="float32", **files, **arguments))
    found = np.load(scratch / "x.npy")
    assert found.shape == expected.shape and expected.std() > 0.02
    np.testing.assert_allclose(found, expected, atol=5e-4)


def test_flux_dev_with_a_second_prompt_and_a_second_pass(flux, tmp_path):
    guidance = {"guidance_scale": 2.5, "true_cfg_scale": 2.0, "negative_prompt": "a blue dog"}
    check(*flux, tmp_path, (1, 15, 12), prompt_2="a photo of a dog", **PICTURE, **guidance)


def test_flux_schnell_ignores_guidance_scale(tmp_path):
    pipeline = pipelines.flux_pipeline(tmp_path / "schnell", guidance=False)
    two = {"num_images_per_prompt": 2}
    check(pipeline, tmp_path / "schnell", tmp_path, (2, 15, 12), two, guidance_scale=3.5, **PICTURE)


def test_wan_with_unipc(wan, tmp_path):
    check(*wan, tmp_path, (1, 5, 3, 2, 6), guidance_scale=5.0, **CLIP)


def test_wan_with_euler(wan, tmp_path):
    import diffusers

    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipeline = diffusers.WanPipeline(**wan.pipeline.components | {"scheduler": scheduler})
    pipeline.save_pretrained(tmp_path / "euler")
    check(pipeline, tmp_path / "euler", tmp_path, (1, 5, 3, 2, 6), guidance_scale=0.5, **CLIP)
