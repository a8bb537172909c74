"""The encoders that need no weights."""

import numpy as np
import pytest

from maxtrain.diffusion.encoders.builtin import CosineAutoencoder, WordEncoder
from maxtrain.diffusion.encoders.choice import autoencoder_for, identify_encoders, text_encoder_for
from maxtrain.errors import ConfigError
from tests.support import tiny


def random_pixels(*shape):
    return np.random.default_rng(0).uniform(-1, 1, (*shape, 3)).astype(np.float32)


@pytest.mark.parametrize(("channels", "side", "frames"), [(3, 1, 1), (5, 1, 1), (27, 3, 1), (48, 2, 4)])
def test_enough_channels_lose_nothing(channels, side, frames):
    autoencoder = CosineAutoencoder(channels, side, frames)
    pixels = random_pixels(2, 1 + 2 * frames, 2 * side, 3 * side)
    latents = autoencoder.encode(pixels)
    assert latents.shape == (2, channels, 3, 2, 3)
    np.testing.assert_allclose(autoencoder.decode(latents), pixels, atol=1e-6)


def test_one_channel_of_one_pixel_is_its_grey():
    grey = random_pixels(2, 1, 3, 5)[..., :1]
    autoencoder = CosineAutoencoder(1, 1, 1)
    latents = autoencoder.encode(grey.repeat(3, axis=-1))
    np.testing.assert_array_equal(latents[:, 0], grey[..., 0])
    np.testing.assert_array_equal(autoencoder.decode(latents), grey.repeat(3, axis=-1))


def test_the_first_channel_is_the_mean_and_the_first_frame_stands_alone():
    pixels = random_pixels(1, 5, 8, 8)
    latents = autoencoder_for(tiny(model_name="wan2.1-1.3b")).encode(pixels)
    assert latents.shape == (1, 16, 2, 1, 1)
    np.testing.assert_allclose(latents[0, 0].ravel(), [pixels[0, 0].mean(), pixels[0, 1:].mean()], atol=1e-6)


@pytest.mark.parametrize("frames", [1, 4])
def test_sixteen_channels_keep_a_flat_colour(frames):
    autoencoder = CosineAutoencoder(16, 8, frames)
    pixels = np.broadcast_to(np.float32([0.2, -0.7, 0.9]), (1, 1 + frames, 8, 16, 3))
    np.testing.assert_allclose(autoencoder.decode(autoencoder.encode(pixels)), pixels, atol=1e-6)


def test_a_word_is_the_same_vector_everywhere():
    text, pooled = WordEncoder(5, 3).encode(["A cat, a", ""], 6)
    # SHAKE-128 of "a" starts with these bytes.
    a = ((np.array([0x85, 0xC8, 0xDE, 0x88, 0xD2]) + 0.5) / 256 - 0.5) * 12**0.5
    np.testing.assert_allclose(text[0, [0, 3]], [a, a], atol=1e-6)
    assert not np.allclose(text[0, 1], text[0, 2])
    np.testing.assert_allclose(pooled[0], text[0, :, :3].sum(axis=0) / 2, atol=1e-6)
    assert not text[0, 4:].any() and not text[1].any() and not pooled[1].any()


def test_only_the_first_prompt_that_is_cut_is_named(caplog):
    encoder = text_encoder_for(tiny(model_name="wan2.1-1.3b"))
    caplog.clear()
    text, pooled = encoder.encode(["a b", "a b c", "a b c d"], 2)
    assert [record.getMessage() for record in caplog.records] == [
        "'a b c' has 3 tokens, and max_sequence_length keeps only 2. Other long prompts are cut too."
    ]
    np.testing.assert_array_equal(text[2], text[0])
    assert pooled is None


def test_their_identity_follows_their_sizes():
    changes = [{}, {"latent_channels": 4}, {"vae_spatial_factor": 4}, {"text_dim": 8}, {"pooled_text_dim": 8}]
    identities = {str(identify_encoders(tiny(model_name="flux-dev", **keys))) for keys in changes}
    assert len(identities) == len(changes)


def test_a_language_model_has_none():
    with pytest.raises(ConfigError, match="is no diffusion model"):
        text_encoder_for(tiny())
