"""Sample pictures or clips of prompt, or of each prompt in prompts_file, into output_file.

python -m maxtrain.generate CONFIG [key=value ...]
python -m maxtrain.generate base_flux_dev.yml prompt="a red fox in snow" output_file=fox.png
python -m maxtrain.generate base_wan_1_3b.yml prompt="a fox runs" num_frames=33 output_file=fox.mp4
python -m maxtrain.generate base.yml load_parameters_path=RUN prompts_file=prompts.txt output_file=out/{}.png

output_file ends in .png, .gif, .mp4 or .npy. Several samples make a grid, or a file each if it has {}.
"""

from typing import Any

from maxtrain import cli
from maxtrain.api import Config
from maxtrain.diffusion.sampling.output import Output
from maxtrain.errors import ConfigError
from maxtrain.models.registry import is_diffusion
from maxtrain.runtime import process

__all__ = ["generate"]


def generate(config: Config) -> dict[str, Any]:
    """Returns the `files` written, the `prompts` and the count of `samples`; for a dry run, `parameters`."""
    _check(config)
    cli.start(config)
    from maxtrain.diffusion.sampling.generation import run_generation

    results = run_generation(config)
    cli.write_results(config.results_file, results)
    return results


def _check(config: Config) -> None:
    """Refuses what it can before JAX loads."""
    if not is_diffusion(config.decoder_block):
        raise ConfigError(
            f"generate samples from a diffusion model, and not from decoder_block={config.decoder_block}. "
            "Start from base_flux_dev.yml or base_wan_1_3b.yml. For text, use maxtrain decode."
        )
    Output.of(config).check_format()


def main(argv: list[str]) -> None:
    config = cli.configure(argv, check=_check)
    for file in generate(config).get("files", []):
        process.say(f"Wrote {file}")


def run() -> None:
    cli.run(main, __doc__)


if __name__ == "__main__":
    run()
