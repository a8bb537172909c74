"""Where each of our weights lies among diffusers' tensors. Import and export share this map."""

from collections.abc import Mapping
from typing import Any

from maxtrain.checkpoints.huggingface.names import Piece, Plan
from maxtrain.layers.layout import unstacked_names
from maxtrain.models.diffusion.diffusers_names import diffusers_name
from maxtrain.models.diffusion.specs import DiffusionSpec

CONVOLUTION = "patch_embedding"  # WAN's first projection, whose weight has a patch's own axes
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


def plan_for(family: str, spec: DiffusionSpec, weights: Mapping[str, Any]) -> Plan:
    """`weights` are arrays, or their shapes."""
    plan = {}
    for weight, x in weights.items():
        if layers := unstacked_names(weight):
            pieces = [_piece(family, spec, layer, x.shape[1:]) for layer in layers]
            plan[weight] = [piece._replace(at=(place,)) for place, piece in enumerate(pieces)]
        else:
            plan[weight] = [_piece(family, spec, weight, x.shape)]
    return plan


def _piece(family: str, spec: DiffusionSpec, weight: str, shape: tuple[int, ...]) -> Piece:
    width = spec.sizes.width
    module, _, leaf = weight.rpartition(".")
    if leaf not in _LEAVES:  # a table of vectors, which we hold end to end
        return Piece(diffusers_name(weight, family), (1, shape[0] // width, width), False, seen_as=shape)
    theirs = diffusers_name(module, family)
    tensor = f"{theirs}.{_LEAVES[leaf]}"
    if theirs == CONVOLUTION and leaf == "kernel":
        return Piece(tensor, (width, spec.latent_channels, *spec.patch), True, seen_as=shape[::-1])
    return Piece(tensor, shape[::-1], transposed=leaf == "kernel")
