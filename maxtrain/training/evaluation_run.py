"""An evaluation that is a run of its own: describe it, check that it fits, load the weights, and measure."""

from typing import Any

from maxtrain.api import Config, Objective
from maxtrain.checkpoints.sources import Saved, WeightSettings, source_of_keys, weight_source
from maxtrain.config import tokenizer_choice
from maxtrain.config.building import blueprint_for, mesh_for, model_name_of
from maxtrain.models.blueprint import Blueprint
from maxtrain.models.summary import describe_model, format_summary
from maxtrain.runtime import process
from maxtrain.runtime.memory import MemoryBudget
from maxtrain.training import agreement
from maxtrain.training.assembly import objective_for
from maxtrain.training.companions import Companions
from maxtrain.training.masks import Masks
from maxtrain.training.resuming import stored_config
from maxtrain.training.rollout_evaluation import evaluator_for
from maxtrain.training.summary import activation_bytes, announce_survey, rollout_needs, weight_needs


def run_evaluation(config: Config, own_objective: Any) -> dict[str, Any]:
    agreement.check_keys(config, saves=False)
    mesh = mesh_for(config)
    blueprint = blueprint_for(config, mesh)
    objective = objective_for(config, own_objective)
    companions = _companions(config, objective, blueprint)
    evaluator = evaluator_for(config, mesh, objective, companions)
    source = weight_source(WeightSettings.of(config))
    budget = MemoryBudget.of(config)
    needs = weight_needs(blueprint, companions) | rollout_needs(objective, mesh)
    needs["activations"] = activation_bytes(
        blueprint, evaluator.batch, evaluator.objective.format, training=False
    )
    summary = describe_model(model_name_of(config), blueprint, objective.format.packed) | {
        "weights": source.describe(),
        "companions": companions.describe(),
        "data": evaluator.data.describe(),
        "memory": budget.describe(mesh, needs),
    }
    process.say(format_summary(summary))
    if config.dry_run:
        return {"parameters": blueprint.parameters}
    budget.check(mesh, needs)

    tokenizer = tokenizer_choice.for_evaluation(config, objective.format)
    agreement.check_weights(config)
    agreement.check_data(evaluator.data.describe, evaluator.data.sources)
    agreement.check_tokenizer(tokenizer)
    counts = announce_survey(evaluator.data, tokenizer)
    evaluator.check_data(tokenizer)
    return evaluator(source.read(blueprint), companions.load(), tokenizer) | counts


def _companions(config: Config, objective: Objective, blueprint: Blueprint) -> Companions:
    """A run of this same objective is measured against the model that it began with."""
    source = source_of_keys(WeightSettings.of(config))
    run = source.checkpoint if objective.companions and isinstance(source, Saved) else None
    if not (run and run.origin and run.config["objective"] == config.objective):
        return Companions(objective.companions, config, blueprint, blueprint.info)
    info = blueprint.info
    if blueprint.adapter:  # The run may have trained other weights beside it.
        info = Masks.of(stored_config(config, run)).freeze(info)
    companions = Companions(objective.companions, config, blueprint, info)
    companions.begin_at(run.origin)
    return companions
