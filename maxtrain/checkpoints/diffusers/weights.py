"""Loads a pipeline's transformer onto the mesh. Each process reads only what its own devices hold."""

from collections.abc import Iterator

import jax

from maxtrain.checkpoints.diffusers.config import form_of
from maxtrain.checkpoints.diffusers.folder import PipelineFolder
from maxtrain.checkpoints.diffusers.names import plan_for
from maxtrain.checkpoints.huggingface.weights import load_by_plan
from maxtrain.errors import CheckpointError
from maxtrain.models.blueprint import Blueprint


def import_transformer(
    folder: PipelineFolder, blueprint: Blueprint, wanted: dict[str, jax.ShapeDtypeStruct]
) -> Iterator[tuple[str, jax.Array]]:
    """All its tensors are checked against `blueprint`. Then what is `wanted` is read, weight by weight."""
    name = folder.files.hf_model
    form = form_of(folder)
    if not isinstance(blueprint.spec, form.spec):
        raise CheckpointError(
            f"hf_model={name} holds a {form.transformer}, and decoder_block builds another kind of model."
        )
    plan = plan_for(form.family, blueprint.spec, blueprint.shapes)
    return load_by_plan(name, folder.tensors(folder.transformer), plan, wanted)
