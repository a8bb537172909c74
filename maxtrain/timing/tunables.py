"""The GPU kernels that a training step uses, each at the sizes that one device sees."""

import math
from collections.abc import Iterator

from maxtrain.kernels import tiles
from maxtrain.kernels.attention.request import AttentionRequest
from maxtrain.kernels.attention.triton import tuning as attention_tuning
from maxtrain.kernels.attention.triton.entries import TRITON
from maxtrain.kernels.grouped import tuning as grouped_tuning
from maxtrain.kernels.grouped.request import GroupedRequest
from maxtrain.kernels.grouped.triton import TritonGrouped
from maxtrain.kernels.tunable import Tunable
from maxtrain.layers.attention import request_for
from maxtrain.layers.diffusion import branches
from maxtrain.layers.dispatch import sizes_on_gpu
from maxtrain.layers.specs import AttentionSpec, ModelSpec
from maxtrain.models.diffusion.specs import DiffusionSpec
from maxtrain.runtime.mesh import shard_count, split_of
from maxtrain.training.step import TrainStep


def tunables_of(step: TrainStep) -> dict[str, Tunable]:
    """By their names in the file of tuned tiles. Of the layers that share one, the first is tuned."""
    spec = step.blueprint.spec
    tunables: list[Tunable] = []
    if isinstance(spec, ModelSpec):
        tunables = [*_attention_tunables(spec, step), *_grouped_tunables(spec, step)]
    elif isinstance(spec, DiffusionSpec):
        request = branches.request_for(spec.sizes, step.blueprint.run, cross=False)
        tunables = _tunables_of_layer(request, spec.sizes.heads, spec.sizes.heads, step)
    found: dict[str, Tunable] = {}
    for tunable in tunables:
        name = tiles.entry_name(tunable.kernel, step.blueprint.run.chip, tunable.dtype, **tunable.shape)
        found.setdefault(name, tunable)
    return found


def _attention_tunables(spec: ModelSpec, step: TrainStep) -> Iterator[Tunable]:
    """The layers that see furthest come first, since they take the most time."""
    format = step.objective.format
    mixers = dict.fromkeys(block.attention for block in spec.layers)
    layers = [mixer for mixer in mixers if isinstance(mixer, AttentionSpec)]
    for layer in sorted(layers, key=lambda layer: -(layer.window or format.token_shape[-1])):
        request = request_for(layer, step.blueprint.run, format.packed)
        yield from _tunables_of_layer(request, layer.query_heads, layer.kv_heads, step)


def _tunables_of_layer(
    request: AttentionRequest, query_heads: int, kv_heads: int, step: TrainStep
) -> list[Tunable]:
    if TRITON.objections(request):
        return []
    mesh = step.blueprint.run.mesh
    length = step.objective.format.token_shape[-1]
    sequences = step.batch.rows // shard_count(mesh, split_of(mesh, "batch", step.batch.rows))
    length_shards = shard_count(mesh, split_of(mesh, "length", length))
    head_shards = length_shards * shard_count(mesh, split_of(mesh, "heads", query_heads))
    heads = math.ceil(query_heads / head_shards)
    group = math.gcd(heads, query_heads // kv_heads)
    return attention_tuning.tunables(
        request, attention_tuning.Sizes(sequences, length, heads, heads // group)
    )


def _grouped_tunables(spec: ModelSpec, step: TrainStep) -> Iterator[Tunable]:
    run = step.blueprint.run
    request = GroupedRequest(run.chip, run.dtype, run.quantization)
    if not run.grouped_matmul or TritonGrouped(run.chip).objections(request):
        return
    length = step.objective.format.token_shape[-1]
    for moe in dict.fromkeys(block.moe for block in spec.layers if block.moe):
        rows, experts, hidden = sizes_on_gpu(run.mesh, moe, step.batch.rows, length)
        yield from grouped_tuning.tunables(request, rows, experts, spec.width, hidden)
