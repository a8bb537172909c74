"""Write a model at export_dir, as a folder that transformers or diffusers loads.

python -m maxtrain.export_hf CONFIG [key=value ...]
python -m maxtrain.export_hf base.yml load_parameters_path=RUN export_dir=my_model
python -m maxtrain.export_hf base.yml load_parameters_path=RUN export_dir=my_model weight_dtype=bfloat16
python -m maxtrain.export_hf base.yml load_parameters_path=LORA_RUN export_dir=my_adapter export_adapter=true
"""

from typing import Any

from maxtrain import cli
from maxtrain.api import Config
from maxtrain.errors import ConfigError
from maxtrain.runtime import process

__all__ = ["export_hf"]


def export_hf(config: Config) -> dict[str, Any]:
    """Returns `parameters`, `model_type` and, unless it is a dry run, `export_dir`."""
    if not config.export_dir:
        raise ConfigError("export_dir is not set. Name the folder to write.")
    cli.start(config)
    from maxtrain import model_files

    results = model_files.export(config)
    cli.write_results(config.results_file, results)
    return results


def main(argv: list[str]) -> None:
    config = cli.configure(argv)
    results = export_hf(config)
    process.say(", ".join(f"{name}: {value}" for name, value in results.items()))


def run() -> None:
    cli.run(main, __doc__)


if __name__ == "__main__":
    run()
