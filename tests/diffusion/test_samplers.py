"""The noise levels and the steps between them, with a toy in place of the model."""

import math

import numpy as np
import pytest

from maxtrain.config.schema import default_values
from maxtrain.diffusion.sampling.samplers import SAMPLERS, Schedule
from maxtrain.errors import ConfigError

NOISE = np.random.default_rng(0).standard_normal((2, 3, 1, 4, 5), np.float32)
TOKENS = 35


def schedule(**keys):
    return Schedule.of(default_values() | keys)


def test_the_shift_is_applied_once():
    levels = schedule(num_inference_steps=4, flow_shift=3).levels(TOKENS, even_steps=True)
    assert levels == pytest.approx([1, 0.9, 0.75, 0.5])


@pytest.mark.parametrize("tokens, logarithm", [(256, 0.5), (4096, 1.15), (7936, 1.8)])
def test_the_shift_follows_the_tokens_also_beyond_their_range(tokens, logarithm):
    levels = schedule(num_inference_steps=2, time_shift=True, flow_shift=9).levels(tokens, even_steps=True)
    assert levels == pytest.approx([1, 1 / (1 + math.exp(-logarithm))])


@pytest.mark.parametrize(
    "keys", [{"shift_token_range": [4, 4]}, {"shift_token_range": [4]}, {"max_shift": 1e6}]
)
def test_a_shift_that_gives_no_steps_is_refused(keys):
    with pytest.raises(ConfigError, match="shift_token_range"):
        schedule(time_shift=True, **keys).levels(TOKENS, even_steps=True)


def test_both_samplers_reach_a_gaussian_and_unipc_sooner():
    """For clean latents of deviation 2 the velocity is known, and the flow doubles the noise."""

    def velocity(x, sigma):
        return x * (sigma - 4 * (1 - sigma)) / (sigma**2 + 4 * (1 - sigma) ** 2)

    def error(sampler):
        levels = schedule(sampler=sampler, num_inference_steps=37).levels(TOKENS, even_steps=True)
        return np.abs(SAMPLERS[sampler].solve(velocity, NOISE, levels) / NOISE - 2).max()

    assert 5 * error("unipc") < error("euler") < 0.1


@pytest.mark.torch
@pytest.mark.parametrize("steps", [1, 2, 3, 9, 50])
@pytest.mark.parametrize("shift", [1.0, 3.0, "by tokens"])
@pytest.mark.parametrize("sampler, even_steps", [("euler", True), ("euler", False), ("unipc", False)])
def test_the_steps_are_those_of_diffusers_schedulers(sampler, even_steps, shift, steps):
    import diffusers
    import torch
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    def toy(x, sigma):
        """It turns with each thousandth, as a time embedding does."""
        return np.tanh(x[..., ::-1]) - sigma * x + 0.1 * math.sin(1000 * sigma)

    time_shift = shift == "by tokens"
    flow_shift = 2.0 if time_shift else shift
    if sampler == "euler":
        theirs = diffusers.FlowMatchEulerDiscreteScheduler(shift=flow_shift, use_dynamic_shifting=time_shift)
    else:
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        theirs = diffusers.UniPCMultistepScheduler(
            flow_shift=flow_shift, use_dynamic_shifting=time_shift, **flow
        )
    sigmas = np.linspace(1, 1 / steps, steps) if even_steps else None  # what FluxPipeline gives it
    theirs.set_timesteps(steps, sigmas=sigmas, mu=calculate_shift(TOKENS))
    theirs.set_begin_index(0)
    expected = torch.tensor(NOISE)
    for timestep in theirs.timesteps:
        velocity = torch.tensor(toy(expected.numpy(), timestep.item() / 1000))
        expected = theirs.step(velocity, timestep, expected).prev_sample

    ours = schedule(sampler=sampler, num_inference_steps=steps, flow_shift=flow_shift, time_shift=time_shift)
    found = SAMPLERS[sampler].solve(toy, NOISE, ours.levels(TOKENS, even_steps))
    np.testing.assert_allclose(found, expected, atol=2e-5)
