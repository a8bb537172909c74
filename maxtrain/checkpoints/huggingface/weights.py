"""Loads a Hugging Face model onto the mesh. Each process reads only what its own devices hold."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np

from maxtrain.checkpoints.huggingface.config import open_model
from maxtrain.checkpoints.huggingface.files import ModelFiles, Tensor, list_tensors
from maxtrain.checkpoints.huggingface.names import (
    EMBEDDING,
    HEAD,
    NOT_NEEDED,
    Piece,
    Plan,
    pieces,
    usual_name,
)
from maxtrain.errors import CheckpointError, first_few
from maxtrain.layers.specs import ModelSpec
from maxtrain.models.blueprint import Blueprint
from maxtrain.models.hf_form import HfForm

_E2M1 = np.array([sign * x for sign in (1, -1) for x in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=-1)  # by byte, low half first


@dataclass(frozen=True)
class _Mxfp4:
    """[experts, inputs, outputs], stored by output: each 32 inputs are 16 bytes and one power of two."""

    blocks: Tensor
    scales: Tensor
    dtype = "float32"

    @property
    def name(self) -> str:
        return self.blocks.name

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, groups = self.scales.shape
        return experts, 32 * groups, outputs

    def read(self, row: int | None = None) -> np.ndarray:
        values = _E2M1_PAIRS[self.blocks.read(row)].reshape(self.shape[2], -1, 32)
        values *= np.exp2(self.scales.read(row) - np.float32(127))[..., None]
        return values.reshape(self.shape[2], -1).T


Stored = Mapping[str, Tensor | _Mxfp4]


def import_weights(
    model: ModelFiles, blueprint: Blueprint, wanted: dict[str, jax.ShapeDtypeStruct]
) -> Iterator[tuple[str, jax.Array]]:
    """The whole folder is checked against `blueprint`. Then what is `wanted` is read, weight by weight."""
    name = model.hf_model
    spec = blueprint.spec
    if not isinstance(spec, ModelSpec):
        raise CheckpointError(
            f"hf_model={name} holds a language model, and decoder_block builds another kind."
        )
    form, keys = open_model(model)
    stored = _by_usual_name(list_tensors(model), form)
    if keys["logits_via_embedding"] and (head := stored.get(HEAD, stored.get(EMBEDDING))):
        stored = {EMBEDDING: head, HEAD: head} | stored  # Either may be the one that was kept.
    if spec.tied_head and HEAD in stored:
        head = stored.pop(HEAD)
        if EMBEDDING in stored and not _equal(head, stored[EMBEDDING]):
            raise CheckpointError(
                f"hf_model={name}: the head is tied to the embedding, but {head.name} differs from it. "
                "Set logits_via_embedding=false to load both."
            )
    plan = {weight: pieces(form, spec, weight, x.shape, stored) for weight, x in blueprint.shapes.items()}
    yield from load_by_plan(name, stored, plan, wanted)


def load_by_plan(
    model: str, stored: Stored, plan: Plan, wanted: dict[str, jax.ShapeDtypeStruct]
) -> Iterator[tuple[str, jax.Array]]:
    """The tensors must be just those that the plan names."""
    _check_match(model, stored, {piece.tensor: piece.shape for parts in plan.values() for piece in parts})
    with ThreadPoolExecutor(8) as pool:
        for weight, x in wanted.items():
            yield weight, _load(x, plan[weight], stored, pool)


def _by_usual_name(tensors: list[Tensor], form: HfForm) -> dict[str, Tensor | _Mxfp4]:
    stored: dict[str, Tensor | _Mxfp4] = {}
    for tensor in tensors:
        name = usual_name(tensor.name, form)
        if name in stored:
            raise CheckpointError(f"{tensor.file} holds {tensor.name}, which is stored twice.")
        if 0 not in tensor.shape and not NOT_NEEDED.fullmatch(name):
            stored[name] = tensor
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        blocks, scales = stored[f"{name}_blocks"], stored.get(f"{name}_scales")
        if not (
            isinstance(blocks, Tensor)
            and isinstance(scales, Tensor)
            and (blocks.dtype, scales.dtype, len(scales.shape)) == ("uint8", "uint8", 3)
            and blocks.shape == (*scales.shape, 16)
        ):
            raise CheckpointError(f"{blocks.name} is not MXFP4: it needs a {name}_scales of matching shape.")
        del stored[f"{name}_blocks"], stored[f"{name}_scales"]
        stored[name] = _Mxfp4(blocks, scales)
    return stored


def _equal(a: Tensor | _Mxfp4, b: Tensor | _Mxfp4) -> bool:
    return a is b or (a.shape == b.shape and np.array_equal(a.read(), b.read()))


def _check_match(model: str, stored: Stored, needed: dict[str, tuple[int, ...]]) -> None:
    found = [(stored[name], shape) for name, shape in needed.items() if name in stored]
    kinds = (
        [f"{name} is missing" for name in needed if name not in stored],
        [f"{x.name} has no place in the model" for name, x in stored.items() if name not in needed],
        [f"{x.name} has shape {x.shape}, not {shape}" for x, shape in found if x.shape != shape],
        [f"{x.name} is {x.dtype}, which is not implemented" for x, _ in found if "float" not in x.dtype],
    )
    lines = [first_few(problems, 3) for problems in kinds if problems]
    if lines:
        raise CheckpointError(
            "\n  ".join([f"The weights of hf_model={model} do not fit the config:", *lines])
        )


def _load(like: jax.ShapeDtypeStruct, parts: list[Piece], stored: Stored, pool: Executor) -> jax.Array:
    """One weight. The host holds one device's share of it at a time."""
    holders = defaultdict(list)
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        holders[tuple(range(size)[cut] for size, cut in zip(like.shape, index, strict=True))].append(device)
    arrays = []
    for spans, devices in holders.items():
        shard = _read_shard(spans, like.dtype, parts, stored, pool)
        arrays += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, arrays)


def _read_shard(
    spans: tuple[range, ...], dtype: np.dtype, parts: list[Piece], stored: Stored, pool: Executor
) -> np.ndarray:
    shard = np.empty([len(span) for span in spans], dtype)

    def fill(piece: Piece) -> None:
        outer = list(zip(piece.at, spans, strict=False))  # the layer and the expert
        inner = spans[len(piece.at) :]
        if all(at in span for at, span in outer):
            source = piece.view(stored[piece.tensor].read(piece.row))
            target = shard[tuple(at - span.start for at, span in outer)]
            target[...] = source[tuple(slice(span.start, span.stop) for span in inner)]

    list(pool.map(fill, parts))
    return shard
