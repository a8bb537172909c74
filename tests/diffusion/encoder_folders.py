"""Folders of tiny encoders with random weights, made without PyTorch, and the keys that suit them."""

import json

import numpy as np
import safetensors.numpy

from maxtrain.diffusion.encoders.clip import Clip
from maxtrain.diffusion.encoders.image_vae import ImageVae
from maxtrain.diffusion.encoders.t5 import T5, Umt5
from maxtrain.diffusion.encoders.video_vae import VideoVae
from tests.support import tiny

# These also suit the pipelines of pipelines.py.
FLUX_KEYS = {
    "model_name": "flux-dev",
    "latent_channels": 3,
    "vae_spatial_factor": 2,
    "text_dim": 28,
    "pooled_text_dim": 20,
}
WAN_KEYS = {"model_name": "wan2.1-1.3b", "latent_channels": 5, "text_dim": 28}

_T5 = {"vocab_size": 40, "d_model": 28, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
_IMAGE_VAE = {
    "_class_name": "AutoencoderKL",
    "latent_channels": 3,
    "block_out_channels": [4, 8],
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 2,
}
_VIDEO_VAE = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 4,
    "z_dim": 5,
    "dim_mult": [1, 1, 1, 1],
    "num_res_blocks": 1,
    "latents_mean": [0.1] * 5,
    "latents_std": [2.0] * 5,
}
_CLIP = {
    "model_type": "clip_text_model",
    "vocab_size": 8,
    "hidden_size": 20,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "eos_token_id": 2,
}


def config_for(keys, folder, **more):
    return tiny(**{**keys, "encoders_path": str(folder), "dtype": "float32", **more})


def write_flux(folder):
    """CLIP's tokenizer is only vocab.json and merges.txt, and T5's only spiece.model."""
    write_part(folder / "vae", ImageVae, _IMAGE_VAE)
    write_part(folder / "text_encoder", Clip, _CLIP)
    write_part(folder / "text_encoder_2", T5, {"model_type": "t5", **_T5})
    tokens = ["a", "b", "a</w>", "b</w>", "ab</w>", "<|startoftext|>", "<|endoftext|>"]
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\na b</w>\n")
    write_sentencepiece(folder / "tokenizer_2")
    return folder


def write_wan(folder):
    write_part(folder / "vae", VideoVae, _VIDEO_VAE)
    write_part(folder / "text_encoder", Umt5, {"model_type": "umt5", **_T5})
    write_sentencepiece(folder / "tokenizer")
    return folder


def write_part(folder, kind, options):
    random = np.random.default_rng(0)
    shapes = kind.read(options, "config.json").shapes()
    tensors = {
        name: (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(options))
    file = "diffusion_pytorch_model.safetensors" if folder.name == "vae" else "model.safetensors"
    safetensors.numpy.save_file(tensors, folder / file)


def write_sentencepiece(folder):
    import sentencepiece

    folder.mkdir()
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a red cat sat on the mat", "the blue dog ran to a cat"] * 4),
            model_writer=file,
            vocab_size=24,
            hard_vocab_limit=False,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )


def change_options(file, **options):
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def change_tensors(part, change):
    """`change` takes the part's tensors by name, and gives the new ones."""
    (file,) = part.glob("*.safetensors")
    safetensors.numpy.save_file(change(safetensors.numpy.load(file.read_bytes())), file)
