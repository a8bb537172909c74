"""Scoring tasks as a run of its own, and the start-up that it shares with tasks in training."""

from typing import TYPE_CHECKING, Any

from maxtrain.api import Config
from maxtrain.checkpoints.sources import WeightSettings, weight_source
from maxtrain.config import tokenizer_choice
from maxtrain.config.building import mesh_for, model_name_of
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.models.summary import describe_model, format_summary
from maxtrain.runtime import process
from maxtrain.runtime.memory import MemoryBudget, bytes_per_device
from maxtrain.tasks.scoring import Scorer, scorer_for
from maxtrain.training import agreement
from maxtrain.training.summary import describe_tasks

if TYPE_CHECKING:
    from maxtrain.tasks.suite import TaskSuite


def run_tasks(config: Config, manager: Any) -> dict[str, Any]:
    """`manager` is what `find_tasks` gave. Prints the scores, and returns them."""
    agreement.check_keys(config, saves=False)
    mesh = mesh_for(config)
    scorer = scorer_for(config, mesh)
    blueprint = scorer.blueprint
    source = weight_source(WeightSettings.of(config))
    budget = MemoryBudget.of(config)
    held = {"weights": bytes_per_device(blueprint.shapes)}
    needs = held | {"activations": scorer.activation_bytes()}
    summary = describe_model(model_name_of(config), blueprint, packed=True) | {
        "weights": source.describe(),
        "tasks": describe_tasks(config),
        "memory": budget.describe(mesh, needs),
    }
    process.say(format_summary(summary))
    if config.dry_run:
        return {"parameters": blueprint.parameters}
    budget.check(mesh, needs)

    agreement.check_weights(config)
    suite = checked_suite(config, manager, scorer, tokenizer_choice.for_decoding(config), held)
    results, table = suite.report(source.read(blueprint))
    process.say(f"\n{table}")
    return results


def checked_suite(
    config: Config, manager: Any, scorer: Scorer, tokenizer: Tokenizer, held: dict[str, int]
) -> "TaskSuite":
    """Loads the tasks, and checks that they run, are the same in all processes, and fit beside `held`."""
    from maxtrain.tasks.suite import TaskSuite  # It imports the harness, which is an extra.

    suite = TaskSuite(config, manager, scorer, tokenizer)
    agreement.check_tasks(suite.requests)
    MemoryBudget.of(config).check(scorer.mesh, held | suite.needs)
    return suite
