"""The model, for users' own programs: as an NNX module, or as a Linen one."""

from typing import TYPE_CHECKING

from ml_collections import FrozenConfigDict

from maxtrain.runtime import process

if TYPE_CHECKING:
    from flax import linen

    from maxtrain.models.transformer import Transformer


def load_model(config: FrozenConfigDict) -> "Transformer":
    """An `nnx.Module` on the config's mesh, with the weights that the config names, or fresh ones."""
    process.start(config)
    from maxtrain.checkpoints.loading import load_weights
    from maxtrain.models.blueprint import Blueprint
    from maxtrain.runtime.memory import bytes_per_device, check_memory
    from maxtrain.runtime.mesh import build_mesh

    mesh = build_mesh(config)
    blueprint = Blueprint.from_config(config, mesh)
    check_memory(config, mesh, {"weights": bytes_per_device(blueprint.shapes)})
    return blueprint.bind(load_weights(config, blueprint))


def linen_model(config: FrozenConfigDict) -> "linen.Module":
    """The same model through Flax's bridge. `init` gives fresh weights, as plain nested arrays."""
    process.start(config)
    from flax import nnx

    from maxtrain.models.blueprint import execution
    from maxtrain.models.registry import model_spec
    from maxtrain.models.transformer import Transformer
    from maxtrain.runtime.mesh import build_mesh

    run = execution(config, build_mesh(config), training=False)
    return nnx.bridge.to_linen(Transformer, model_spec(config), run, metadata_fn=None)
