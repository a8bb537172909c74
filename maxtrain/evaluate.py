"""Measure a model's loss on eval_dataset_path, or else dataset_path, or its scores on tasks.

python -m maxtrain.evaluate CONFIG [key=value ...]
python -m maxtrain.evaluate base.yml load_parameters_path=RUN dataset_path=held_out.jsonl
python -m maxtrain.evaluate base.yml hf_model=HuggingFaceTB/SmolLM2-135M dataset_path=book.txt
python -m maxtrain.evaluate base.yml hf_model=HuggingFaceTB/SmolLM2-135M tasks=hellaswag,arc_easy
"""

from typing import Any

from maxtrain import cli
from maxtrain.api import Config, Objective
from maxtrain.config.evaluation import measures_loss
from maxtrain.data.loader import check_data_exists
from maxtrain.runtime import process
from maxtrain.tasks.catalog import CatalogSettings, check_available, find_tasks

__all__ = ["evaluate"]


def evaluate(config: Config, *, objective: Objective | type[Objective] | None = None) -> dict[str, Any]:
    """Returns `loss`, `perplexity`, `targets` and `documents`; for a dry run, `parameters`.

    With the key `tasks` it returns `tasks` and `task_settings`, and the loss only if its data is named.
    """
    _check(config)
    cli.start(config)
    task_manager = find_tasks(CatalogSettings.of(config)) if config.tasks else None
    from maxtrain.training.evaluation_run import run_evaluation
    from maxtrain.training.task_run import run_tasks

    results = run_evaluation(config, objective) if measures_loss(config) else {}
    if task_manager is not None:
        results |= run_tasks(config, task_manager)
    cli.write_results(config.results_file, results)
    return results


def _check(config: Config) -> None:
    """Refuses what it can before JAX loads."""
    if config.tasks:
        check_available(CatalogSettings.of(config))
    if not config.dry_run and measures_loss(config):
        check_data_exists(config, evaluation=True)


def main(argv: list[str]) -> None:
    config = cli.configure(argv, check=_check)
    figures = {name: value for name, value in evaluate(config).items() if not isinstance(value, dict)}
    if figures:
        process.say(", ".join(f"{name}: {round(value, 4)}" for name, value in figures.items()))


def run() -> None:
    cli.run(main, __doc__)


if __name__ == "__main__":
    run()
