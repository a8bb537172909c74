"""What the tests of diffusers' folders and LoRA files share."""

import numpy as np

from maxtrain import pyconfig


def configure(**keys):
    return pyconfig.initialize(["test", "base.yml"], **{"dtype": "float32", **keys})


def random_inputs(config):
    """The arguments of diffusers' `forward`, for 3 by 5 tokens and a text of 7."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    inputs = {"encoder_hidden_states": normal(2, 7, config.text_dim)}
    if config.decoder_block == "wan":
        latents = normal(2, config.latent_channels, 2, 6, 10)
        return inputs | {"hidden_states": latents, "timestep": np.array([37, 912])}
    if config.guidance_embeds:
        inputs["guidance"] = np.float32([3.5, 1])
    return inputs | {
        "hidden_states": normal(2, 15, 4 * config.latent_channels),
        "pooled_projections": normal(2, config.pooled_text_dim),
        "timestep": np.float32([0.037, 0.912]),
        "img_ids": np.indices((1, 3, 5), np.float32).reshape(3, -1).T,
        "txt_ids": np.zeros((7, 3), np.float32),
    }


def their_prediction(transformer, inputs):
    import torch

    with torch.no_grad():
        return transformer(**{name: torch.tensor(x) for name, x in inputs.items()}).sample.numpy()
