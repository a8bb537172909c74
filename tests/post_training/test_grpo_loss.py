"""GRPO's loss and gradient are those of a plain loop over completions and tokens."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtrain.inference.scheduler import Request
from maxtrain.objectives.rl.groups import group_advantages
from tests.inference.support import random_weights
from tests.post_training.grpo_support import rl
from tests.support import train_step

PROMPTS = [[5, 0, 7]] * 3 + [[9]] * 3
COMPLETIONS = [[1, 2, 3], [4], [6, 0], [8, 8], [3], [2, 9, 1]]
REWARDS = [[1.0, 0.0, 0.1], [0.0, 2.0, 2.0]]
TEMPERATURE, LOW, HIGH, LIMIT = 0.9, 0.2, 0.3, 5


def plain_loss(log_probs, reference, sampled, beta, mode, algo, iterations):
    """Each of the first three is a list of log-probabilities for each completion."""
    losses = []
    for row, own in enumerate(log_probs):
        group = REWARDS[row // 3]
        advantage = (group[row % 3] - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        old = sampled[row] if iterations > 1 else jax.lax.stop_gradient(own)
        total = 0
        for token in range(len(own)):
            ratio = jnp.exp(own[token] - old[token] if algo == "grpo" else jnp.mean(own - old))
            total -= jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - LOW, 1 + HIGH) * advantage)
            difference = reference[row][token] - own[token]
            total += beta * (jnp.exp(difference) - difference - 1)
        losses.append(total / len(own) if mode == "sequence-mean-token-mean" else total)
    divisors = {"token-mean": sum(map(len, log_probs)), "sequence-mean-token-scale": LIMIT * len(losses)}
    return sum(losses) / divisors.get(mode, len(losses))


@pytest.mark.parametrize(
    ("beta", "mode", "algo", "iterations", "microbatches"),
    [
        (0.08, "sequence-mean-token-mean", "grpo", 1, 1),
        (0.5, "token-mean", "grpo", 2, 4),
        pytest.param(0, "sequence-mean-token-scale", "gspo-token", 2, 1, marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_gradient_equal_a_plain_loops(beta, mode, algo, iterations, microbatches):
    keys = {"grpo_beta": beta, "loss_agg_mode": mode, "loss_algo": algo, "num_iterations": iterations}
    config = rl(rl=keys | {"epsilon_high": HIGH}, gradient_accumulation_steps=microbatches, scan_layers=False)
    step = train_step(config)
    weights = random_weights(step.blueprint)
    starting = {name: 0.9 * np.asarray(x) for name, x in weights.items()}
    pairs = list(zip(PROMPTS, COMPLETIONS, strict=True))
    ids = np.array([(prompt + completion + [0] * 8)[:8] for prompt, completion in pairs])

    def log_probs_under(weights):
        table = jax.nn.log_softmax(step.blueprint.bind(weights)(ids) / TEMPERATURE)
        return [
            table[row, len(prompt) - 1 + np.arange(len(completion)), np.array(completion)]
            for row, (prompt, completion) in enumerate(pairs)
        ]

    random = np.random.default_rng(1)
    now = jax.device_get(jax.jit(log_probs_under)(weights))
    sampled = [own + random.uniform(-0.7, 0.7, len(own)).astype("f") for own in now]

    def expected(weights):
        reference = log_probs_under(starting)
        return plain_loss(log_probs_under(weights), reference, sampled, beta, mode, algo, iterations)

    requests = [
        Request(prompt, LIMIT, completion, log_probs=list(old))
        for (prompt, completion), old in zip(pairs, sampled, strict=True)
    ]
    rows = step.batch.padding()
    for name, values in step.objective.rollout.rows_of(
        requests, group_advantages(np.array(REWARDS)).ravel()
    ).items():
        rows[name][: len(values)] = values
    companions = {"reference": starting} if beta else {}
    assert step.companions.shapes.keys() == companions.keys()
    assert step.batch.microbatches == microbatches

    batch = step.batch.to_devices(rows)
    _, gradients, loss, sums = jax.jit(step.gradients)(step.fresh_state(weights), companions, batch, 0)
    expected_loss, expected_gradients = jax.jit(jax.value_and_grad(expected))(weights)
    np.testing.assert_allclose(loss, expected_loss, atol=1e-6)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, expected_gradients[name], atol=1e-5, err_msg=name)
    metrics = step.objective.metrics(sums)
    assert (metrics["clipped_fraction"] > 0) == (iterations > 1)
    gaps = np.abs(np.concatenate(now) - np.concatenate(sampled))
    np.testing.assert_allclose(metrics["sampler_gap"], gaps.mean(), rtol=1e-5)


def test_equal_rewards_give_no_advantage_even_where_their_mean_is_rounded():
    assert not group_advantages(np.full((1, 3), 0.1)).any()
