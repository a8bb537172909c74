"""A tiny FLUX learns to write digits: python examples/digits.py [GRID.png]

It trains from scratch on a folder of scikit-learn's 1,797 handwritten digits with captions, and then draws
each digit ten times. It needs scikit-learn and the diffusion extra.
"""

import sys
import tempfile
from pathlib import Path

import einops
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from maxtrain import pyconfig
from maxtrain.generate import generate
from maxtrain.train import train

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
FULL_INK = 16  # the data's darkest pixel
ZOOM = 5
KEYS = {
    "decoder_block": "flux",
    "base_emb_dim": 64,
    "base_num_query_heads": 2,
    "head_dim": 32,
    "base_mlp_dim": 192,
    "base_num_decoder_layers": 1,
    "num_single_layers": 2,
    "time_embedding_dim": 64,
    "rope_max_timescale": 100,
    # With these the built-in encoders make a latent of each grey pixel, and a vector of the caption's word.
    "vae_spatial_factor": 1,
    "latent_channels": 1,
    "text_dim": 32,
    "pooled_text_dim": 32,
    "resolution": 8,
    "max_sequence_length": 1,
    "dtype": "float32",
    "remat_policy": "none",
}
TRAINING = {
    "steps": 1200,
    "num_epoch": -1,
    "per_device_batch_size": 32,
    "learning_rate": 4e-3,
    "learning_rate_final_fraction": 0.0,
    "warmup_steps_fraction": 0.05,
    "adam_weight_decay": 0.0,
    "noise_distribution": "logit_normal",
    "caption_dropout_rate": 0.1,  # Guidance needs a model that can also draw without a caption.
}
SAMPLING = {
    "samples_per_prompt": 10,
    "per_device_batch_size": 100,
    "num_inference_steps": 20,
    "true_cfg_scale": 1.5,
}


def write_dataset(folder, digits):
    folder.mkdir()
    for number, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        as_picture(1 - ink / FULL_INK).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(NAMES[label])
    return folder


def as_picture(grey):
    return Image.fromarray(np.round(255 * grey).astype(np.uint8))


def main(grid_file="digits.png", **training):
    """Returns how many of the 100 samples a classifier of the real digits reads as their prompt."""
    digits = load_digits()
    with tempfile.TemporaryDirectory() as folder:
        data = {
            "dataset_path": write_dataset(Path(folder, "digits"), digits),
            "base_output_directory": folder,
        }
        run = train(pyconfig.initialize(["digits", "base.yml"], **KEYS | TRAINING | data | training))

        Path(folder, "prompts.txt").write_text("\n".join(NAMES))
        files = {
            "load_parameters_path": run["run_folder"],
            "prompts_file": Path(folder, "prompts.txt"),
            "output_file": Path(folder, "samples.npy"),
        }
        generate(pyconfig.initialize(["digits", "base.yml"], **KEYS | SAMPLING | files))
        grey = np.load(files["output_file"]).mean(axis=-1)

    framed = np.pad(grey, ((0, 0), (2, 2), (2, 2)), constant_values=1)
    grid = einops.rearrange(framed, "(digit sample) height width -> (sample height) (digit width)", digit=10)
    as_picture(grid).resize((ZOOM * len(grid),) * 2, Image.Resampling.BICUBIC).save(grid_file)
    read = SVC(gamma=0.001).fit(digits.data, digits.target).predict(FULL_INK * (1 - grey.reshape(100, -1)))
    return int(np.sum(read == np.repeat(range(10), 10)))


if __name__ == "__main__":
    file = sys.argv[1] if len(sys.argv) > 1 else "digits.png"
    print(f"A classifier reads {main(file)} of the 100 samples in {file} as the digit that was asked for.")
