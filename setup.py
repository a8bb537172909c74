import runpy
from pathlib import Path

from setuptools import find_packages, setup

version = runpy.run_path(str(Path(__file__).with_name("maxtrain") / "version.py"))["__version__"]

setup(
    name="maxtrain",
    version=version,
    description="Train, evaluate and benchmark large language models in JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[*find_packages(include=["maxtrain", "maxtrain.*"]), "maxtrain.configs"],
    package_dir={"maxtrain.configs": "configs"},
    package_data={
        "maxtrain": ["py.typed", "kernels/cpu/*.cc", "kernels/cpu/*.h"],
        "maxtrain.configs": ["*.yml", "**/*.yml"],
    },
    entry_points={"console_scripts": ["maxtrain = maxtrain.__main__:main"]},
    install_requires=[
        "absl-py",
        "etils[epath]",
        "flax>=0.12.8",
        "google-crc32c",
        "grain>=0.2.19",
        "huggingface-hub",
        # Flax 0.12.12 imports a private name that jax 0.12.2 lacks. Lift both caps once a Flax runs on it.
        "jax>=0.10.2,<0.12.2",
        "jaxlib>=0.10.2,<0.12.2",
        "jaxtyping",
        "jinja2>=3.1.6",
        "ml-collections",
        "ml-dtypes",
        "numpy",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.13",
        "psutil",
        "pyarrow",
        "pyyaml",
        "safetensors",
        "sentencepiece",
        "tensorboardX",
        "tensorflow-datasets",
        "tensorstore",
        "tiktoken",
        "tokenizers",
        "tqdm",
        "transformers>=5.27",
    ],
    extras_require={
        "cuda": ["jax[cuda12]"],
        "cuda13": ["jax[cuda13]"],
        "rocm": ["jax[rocm7-local]"],
        "tpu": ["jax[tpu]"],
        "gcs": ["gcsfs"],
        "hf": ["datasets"],
        "eval": ["lm_eval>=0.4.13,<0.5"],
        "dev": [
            "import-linter",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "tensorboard",
            "types-PyYAML",
            "zstandard",
        ],
    },
)
