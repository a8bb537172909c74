"""The encoders that a config names: those of `encoders_path`, or the built-in ones."""

from maxtrain.api import Config
from maxtrain.checkpoints.diffusers.config import lacks_encoders
from maxtrain.checkpoints.diffusers.folder import PipelineFolder
from maxtrain.checkpoints.huggingface.files import ModelFiles
from maxtrain.data.readers.shards import warn_once
from maxtrain.diffusion.encoders.builtin import CosineAutoencoder, WordEncoder
from maxtrain.diffusion.encoders.fingerprint import fingerprint
from maxtrain.diffusion.encoders.interface import Autoencoder, TextEncoder
from maxtrain.diffusion.encoders.pipeline import Pipeline
from maxtrain.diffusion.encoders.text import FluxTextEncoder, FluxTextParts, WanTextEncoder
from maxtrain.diffusion.encoders.vae import PretrainedAutoencoder
from maxtrain.errors import ConfigError
from maxtrain.models.diffusion.specs import DiffusionSpec
from maxtrain.models.registry import model_spec


def autoencoder_for(config: Config) -> Autoencoder:
    """Its weights are read now, and freed with the object."""
    if not config.encoders_path:
        if config.hf_model and lacks_encoders(PipelineFolder(ModelFiles.of(config))):
            warn_once(
                f"hf_model={config.hf_model} has no encoders, and the built-in ones mean nothing to "
                "pretrained weights. Name its pipeline in encoders_path."
            )
        return CosineAutoencoder(
            config.latent_channels, config.vae_spatial_factor, config.vae_temporal_factor
        )
    vae = Pipeline.of(config).vae()
    return PretrainedAutoencoder(vae.architecture, vae.tensors(), config.dtype)


def text_encoder_for(config: Config) -> TextEncoder:
    """Its weights are read now, and freed with the object."""
    if not config.encoders_path:
        return WordEncoder(config.text_dim, _pooled_dim(config))
    parts = Pipeline.of(config).text(_pooled_dim(config))
    if isinstance(parts, FluxTextParts):
        return FluxTextEncoder(parts, config.dtype)
    return WanTextEncoder(parts, config.dtype)


def check_encoders(config: Config) -> None:
    """Refuses encoders whose options do not suit the model. It neither reads nor downloads weights."""
    if config.encoders_path:
        pipeline = Pipeline.of(config)
        pipeline.vae()
        pipeline.text(_pooled_dim(config))


def identify_encoders(config: Config) -> dict[str, str]:
    """Changes with the encoders' weights and options, and not with where they are stored."""
    if not config.encoders_path:
        patch = f"{config.vae_temporal_factor}x{config.vae_spatial_factor}x{config.vae_spatial_factor}"
        return {
            "autoencoder": f"built-in, {config.latent_channels} cosines of {patch} pixels",
            "text_encoder": f"built-in, {config.text_dim} wide, {_pooled_dim(config)} pooled",
        }
    pipeline = Pipeline.of(config)
    vae = pipeline.vae()
    text = pipeline.text(_pooled_dim(config))
    return {
        "autoencoder": f"pretrained, {fingerprint(vae)}",
        "text_encoder": f"pretrained, {fingerprint(*text)}",
    }


def describe_encoders(config: Config) -> str:
    """A line for the summary. It reads no file."""
    if not config.encoders_path:
        return "built in, without weights: cosine terms of the pixels, and a fixed vector for each word"
    if config.encoders_revision:
        return f"from {config.encoders_path} at {config.encoders_revision}"
    return f"from {config.encoders_path}"


def _pooled_dim(config: Config) -> int:
    spec = model_spec(config)
    if not isinstance(spec, DiffusionSpec):
        raise ConfigError(f"decoder_block={config.decoder_block} is no diffusion model, and has no encoders.")
    return spec.pooled_size
