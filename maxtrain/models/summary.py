"""The lines of the start-up summary that describe the model and how it will run."""

import collections

from ml_collections import FrozenConfigDict

from maxtrain.kernels.grouped_matmul import Megablox
from maxtrain.kernels.selection import choose_attention
from maxtrain.layers.attention import request_for
from maxtrain.models.blueprint import Blueprint
from maxtrain.quant.formats import FORMATS, check_chip


def format_summary(lines: dict[str, str]) -> str:
    return "\n".join(f"{label + ':':<14}{text}" for label, text in lines.items() if text)


def describe_model(config: FrozenConfigDict, blueprint: Blueprint, packed: bool) -> dict[str, str]:
    """Choosing the kernels is also what tries them on the device."""
    spec, run = blueprint.spec, blueprint.run
    name = config.decoder_block if config.model_name == "default" else config.model_name
    axes = " x ".join(f"{axis} {size}" for axis, size in run.mesh.shape.items() if size > 1)
    return {
        "model": f"{name}{' (tiny)' * config.tiny}, {len(spec.layers)} layers of width {spec.width}, "
        f"{blueprint.parameters:,} parameters",
        "mesh": f"{run.mesh.size} {run.chip.kind} device{'s' * (run.mesh.size > 1)}{': ' * bool(axes)}{axes}",
        "attention": _attention(blueprint, packed),
        "experts": _experts(blueprint),
        "numerics": f"{run.dtype} matmuls, {run.weight_dtype} weights",
        "quantization": _quantization(config.quantization, blueprint) if config.quantization else "",
    }


def _attention(blueprint: Blueprint, packed: bool) -> str:
    run, parts = blueprint.run, []
    for spec, count in collections.Counter(block.attention for block in blueprint.spec.layers).items():
        backend, passed_over = choose_attention(request_for(spec, run, packed), run.attention)
        kind = "latent" if spec.latent else f"window-{spec.window}" if spec.window else "global"
        parts.append(
            f"{backend.name} in {count} {kind} layer{'s' * (count > 1)}"
            + f" ({passed_over})" * bool(passed_over)
        )
    return "; ".join(parts)


def _experts(blueprint: Blueprint) -> str:
    run, routers = blueprint.run, [block.moe.router for block in blueprint.spec.layers if block.moe]
    if not routers:
        return ""
    path = f"capacity factor {run.capacity_factor}" if run.capacity_factor else "room for every token in each"
    if run.grouped_matmul:
        path = f"dropless, on the {run.grouped_matmul.kernel.name} grouped matmul"
    return f"top {routers[0].top_k} of {routers[0].experts} in {len(routers)} layers; {path}"


def _quantization(name: str, blueprint: Blueprint) -> str:
    run, layers = blueprint.run, blueprint.spec.layers
    forward, gradient = (dtype.dtype.name for dtype in (FORMATS[name].forward, FORMATS[name].gradient))  # type: ignore[union-attr]
    routed = any(block.moe for block in layers)
    quantized = [
        "attention projections",
        *["MLPs"] * any(block.mlp for block in layers),
        *["experts"] * routed,
    ]
    text = (
        f"{name} ({forward} forward, {gradient} gradients), {check_chip(name, run.chip)}. "
        f"Quantized: {', '.join(quantized)}. "
        f"Not quantized: embedding, attention scores, {'router, ' * routed}norms, output head."
    )
    if routed and run.grouped_matmul and isinstance(run.grouped_matmul.kernel, Megablox):
        text += " megablox takes no 8-bit operands, so the experts' are rounded through the format."
    return text
