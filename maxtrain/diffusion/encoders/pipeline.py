"""Finds the encoders in the pipeline that `encoders_path` names, and checks that they suit the model."""

from dataclasses import dataclass, field

from maxtrain.checkpoints.diffusers.folder import PipelineFolder
from maxtrain.checkpoints.huggingface.files import ModelFiles
from maxtrain.diffusion.encoders.clip import Clip
from maxtrain.diffusion.encoders.image_vae import ImageVae
from maxtrain.diffusion.encoders.part import Part, StoredModel
from maxtrain.diffusion.encoders.t5 import T5, Umt5
from maxtrain.diffusion.encoders.text import FluxTextParts, WanTextParts
from maxtrain.diffusion.encoders.tokenizer import TokenizerFiles
from maxtrain.diffusion.encoders.vae import Vae
from maxtrain.diffusion.encoders.video_vae import VideoVae
from maxtrain.settings import Settings

_VAES: dict[str, type[Vae]] = {"AutoencoderKL": ImageVae, "AutoencoderKLWan": VideoVae}
_T5S: dict[str, type[T5]] = {"t5": T5, "umt5": Umt5}


class _EncoderFiles(ModelFiles):
    key = "encoders_path"
    revision_key = "encoders_revision"


@dataclass(frozen=True)
class Pipeline(Settings):
    """Its methods read options, and no weights."""

    encoders_path: str
    encoders_revision: str
    hf_access_token: str = field(repr=False)
    latent_channels: int
    vae_spatial_factor: int
    vae_temporal_factor: int
    text_dim: int

    def vae(self) -> StoredModel[Vae]:
        vae = self._part("vae").model("_class_name", _VAES)
        vae.require("latent_channels", self.latent_channels, vae.architecture.channels)
        vae.require("vae_spatial_factor", self.vae_spatial_factor, vae.architecture.spatial_factor)
        vae.require("vae_temporal_factor", self.vae_temporal_factor, vae.architecture.temporal_factor)
        return vae

    def text(self, pooled_dim: int) -> FluxTextParts | WanTextParts:
        """A model that takes a pooled vector needs FLUX's two encoders."""
        if not pooled_dim:
            return WanTextParts(*self._t5("text_encoder", "tokenizer"))
        clip = self._part("text_encoder").model("model_type", {"clip_text_model": Clip})
        clip.require("pooled_text_dim", pooled_dim, clip.architecture.hidden_size)
        clip_tokenizer = TokenizerFiles(self._part("tokenizer"), "CLIPTokenizer")
        return FluxTextParts(*self._t5("text_encoder_2", "tokenizer_2"), clip, clip_tokenizer)

    def _t5(self, encoder: str, tokenizer: str) -> tuple[StoredModel[T5], TokenizerFiles]:
        t5 = self._part(encoder).model("model_type", _T5S)
        t5.require("text_dim", self.text_dim, t5.architecture.d_model)
        return t5, TokenizerFiles(self._part(tokenizer), "T5Tokenizer")

    @property
    def folder(self) -> PipelineFolder:
        return PipelineFolder(_EncoderFiles(self.encoders_path, self.hf_access_token, self.encoders_revision))

    def _part(self, name: str) -> Part:
        return Part(self.folder, name)
