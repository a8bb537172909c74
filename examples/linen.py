"""Train a maxtrain model as a Linen module, in a loop of your own: python examples/linen.py"""

import jax
import optax

from maxtrain import linen_model, pyconfig


def main() -> list[float]:
    config = pyconfig.initialize(
        ["linen", "base.yml", "model_name=mixtral-8x7b", "quantization=fp8"], tiny=True
    )
    model = linen_model(config)
    tokens = jax.random.randint(jax.random.key(0), (4, 33), 0, config.vocab_size)
    params = model.init(jax.random.key(1), tokens)["params"]
    optimizer = optax.adamw(3e-3)

    def loss_of(params):
        logits = model.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    def step(params, state):
        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = optimizer.init(params), []
    for _ in range(10):
        params, state, loss = step(params, state)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    print(*(f"{loss:.3f}" for loss in main()))
