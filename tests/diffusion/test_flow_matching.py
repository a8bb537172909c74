"""The objective alone, with a stand-in for the model whose answer is known."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtrain.objectives.flow_matching import FlowMatching
from maxtrain.objectives.noise_levels import NoiseLevels
from tests.support import tiny

SIZES = {"model_name": "flux-dev", "height": 32, "width": 48, "text_dim": 4, "pooled_text_dim": 4}
KEY = jax.random.key(0)


def velocity(latents, sigma, text, pooled, guidance, dropout_key):
    return 0.5 * latents + (sigma * guidance).reshape(-1, 1, 1, 1, 1)


MODELS = {"model": SimpleNamespace(velocity=velocity, run=SimpleNamespace(dropout_rate=0))}


def objective_and_batch(examples, **keys):
    objective = FlowMatching(tiny(**SIZES, **keys))
    rows = [objective.format.random_row(0, index) for index in examples]
    return objective, {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def loss_at(objective, batch, step, key=KEY):
    return float(objective.at_step(step).loss(MODELS, batch, key, 1)[0])


@pytest.mark.parametrize(
    ("weighting", "weights"),
    [("none", [1, 1]), ("bell", [1.7942, 0]), ("inverse_square", [4, 1]), ("cosmap", [4 / np.pi, 2 / np.pi])],
)
def test_the_loss_is_the_weighted_error_of_the_velocity_and_padding_counts_for_nothing(weighting, weights):
    objective, batch = objective_and_batch(range(3), loss_weighting=weighting, training_guidance_scale=2)
    noise = np.random.default_rng(1).standard_normal(batch["latents"].shape).astype("f")
    batch |= {"noise": noise, "sigma": np.float32([0.5, 1, 0.3])}
    batch["size"][2] = 0
    expected = 0
    for weight, sigma, clean, noise in zip(
        weights, batch["sigma"], batch["latents"], batch["noise"], strict=False
    ):
        predicted = 0.5 * ((1 - sigma) * clean + sigma * noise) + 2 * sigma
        expected += weight * np.mean((predicted - (noise - clean)) ** 2)
    assert objective.count(batch) == 2
    assert loss_at(objective, batch, 0) == pytest.approx(expected, rel=1e-4)


def test_noise_depends_on_the_seed_the_step_and_the_example_alone():
    objective, batch = objective_and_batch([4, 7, 9])
    whole = loss_at(objective, batch, 5)
    parts = [objective_and_batch(examples)[1] for examples in ([9, 4], [7])]
    in_parts = sum(loss_at(objective, part, 5, jax.random.key(index)) for index, part in enumerate(parts))
    assert in_parts == pytest.approx(whole, rel=1e-6)

    reseeded, _ = objective_and_batch([0], init_weights_seed=1)
    renumbered = batch | {"example": batch["example"] + 1}
    others = loss_at(objective, batch, 6), loss_at(reseeded, batch, 5), loss_at(objective, renumbered, 5)
    assert all(abs(other - whole) > 1e-2 for other in others)


def test_evaluation_has_fixed_noise_at_each_listed_level_and_no_weighting():
    objective, batch = objective_and_batch(range(2), timesteps_list=[0, 1000], loss_weighting="bell")
    loss, by_level = objective.loss(MODELS, batch, None, 1)
    assert loss_at(objective, batch, 8, key=None) == loss
    assert loss == pytest.approx((by_level["loss_at_0"] + by_level["loss_at_1000"]) / 2)
    at_zero = batch | {"sigma": np.zeros(2, "f")}
    assert loss_at(objective, at_zero, 0, key=None) == pytest.approx(by_level["loss_at_0"])


@pytest.mark.parametrize(
    ("levels", "quartiles"),
    [
        (NoiseLevels("uniform", 0, 1, 1, "none"), [0.25, 0.5, 0.75]),
        (NoiseLevels("uniform", 0, 1, 3, "none"), [0.5, 0.75, 0.9]),
        (NoiseLevels("logit_normal", 1, 2, 1, "none"), 1 / (1 + np.exp([0.349, -1, -2.349]))),
    ],
)
def test_noise_levels_have_the_quartiles_of_their_distribution(levels, quartiles):
    drawn = jax.vmap(levels.draw)(jax.random.split(KEY, 20_000))
    np.testing.assert_allclose(jnp.quantile(drawn, jnp.array([0.25, 0.5, 0.75])), quartiles, atol=0.015)
