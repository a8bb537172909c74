"""The encoders that a config names: those of `encoders_path`, or the built-in ones."""

from maxtrain.api import Config
from maxtrain.diffusion.encoders.builtin import CosineAutoencoder, WordEncoder
from maxtrain.diffusion.encoders.interface import Autoencoder, TextEncoder
from maxtrain.errors import ConfigError
from maxtrain.models.diffusion.specs import DiffusionSpec
from maxtrain.models.registry import model_spec


def autoencoder_for(config: Config) -> Autoencoder:
    """Its weights are read now, and freed with the object."""
    _refuse_pretrained(config)
    return CosineAutoencoder(config.latent_channels, config.vae_spatial_factor, config.vae_temporal_factor)


def text_encoder_for(config: Config) -> TextEncoder:
    """Its weights are read now, and freed with the object."""
    _refuse_pretrained(config)
    return WordEncoder(config.text_dim, _pooled_dim(config))


def identify_encoders(config: Config) -> dict[str, str]:
    """Changes with the encoders' weights and options, and not with where they are stored."""
    _refuse_pretrained(config)
    patch = f"{config.vae_temporal_factor}x{config.vae_spatial_factor}x{config.vae_spatial_factor}"
    return {
        "autoencoder": f"built-in, {config.latent_channels} cosines of {patch} pixels",
        "text_encoder": f"built-in, {config.text_dim} wide, {_pooled_dim(config)} pooled",
    }


def describe_encoders(config: Config) -> str:
    """A line for the summary. It reads no file."""
    if not config.encoders_path:
        return "built in, without weights: cosine terms of the pixels, and a fixed vector for each word"
    if config.encoders_revision:
        return f"from {config.encoders_path} at {config.encoders_revision}"
    return f"from {config.encoders_path}"


def _refuse_pretrained(config: Config) -> None:
    if config.encoders_path:
        raise ConfigError(f"encoders_path={config.encoders_path} cannot be read yet.")


def _pooled_dim(config: Config) -> int:
    spec = model_spec(config)
    if not isinstance(spec, DiffusionSpec):
        raise ConfigError(f"decoder_block={config.decoder_block} is no diffusion model, and has no encoders.")
    return spec.pooled_size
