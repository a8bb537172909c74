"""Encode pictures or clips and their captions into a cache, for a diffusion model to train on.

python -m maxtrain.encode CONFIG [key=value ...]
python -m maxtrain.encode base_flux_dev.yml dataset_path=photos resolution=512
python -m maxtrain.encode base_wan_1_3b.yml dataset_path=clips latent_cache_path=encoded
python -m maxtrain.encode base_flux_dev.yml dataset_path=photos dry_run=true    only pair files with captions

It encodes only what the cache lacks, and eval_dataset_path too. `train` does the same by itself.
"""

from typing import Any

from maxtrain import cli
from maxtrain.api import Config
from maxtrain.data.loader import check_data_exists
from maxtrain.errors import ConfigError
from maxtrain.models.registry import is_diffusion

__all__ = ["encode"]


def encode(config: Config) -> dict[str, Any]:
    """Returns `examples`, `skipped`, `skipped_files` and, unless it is a dry run, `buckets` and `cache`.

    Those of eval_dataset_path are under `evaluation`.
    """
    _check(config)
    cli.start(config)
    from maxtrain.diffusion.encoding_run import run_encoding

    results = run_encoding(config)
    cli.write_results(config.results_file, results)
    return results


def _check(config: Config) -> None:
    """Refuses what it can before JAX loads."""
    if not is_diffusion(config.decoder_block):
        raise ConfigError(
            f"encode is for diffusion models, and not for decoder_block={config.decoder_block}. "
            "Start from base_flux_dev.yml or base_wan_1_3b.yml."
        )
    if config.dataset_type == "synthetic" or not (config.dataset_path or config.hf_path):
        raise ConfigError("There is nothing to encode. Set dataset_path to a folder of pictures or clips.")
    check_data_exists(config)
    check_data_exists(config, evaluation=True)


def main(argv: list[str]) -> None:
    encode(cli.configure(argv, check=_check))


def run() -> None:
    cli.run(main, __doc__)


if __name__ == "__main__":
    run()
