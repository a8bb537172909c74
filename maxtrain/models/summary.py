"""The lines of the start-up summary that describe the model and how it will run."""

from maxtrain.layers.execution import Execution
from maxtrain.layers.layout import without_layer_numbers
from maxtrain.models.adapter_spec import FACTORS
from maxtrain.models.blueprint import Blueprint


def format_summary(lines: dict[str, str]) -> str:
    return "\n".join(f"{label + ':':<14}{text}" for label, text in lines.items() if text)


def describe_model(name: str, blueprint: Blueprint, packed: bool) -> dict[str, str]:
    """Labelled lines, for any spec. Naming its kernels is also what tries them on the device."""
    run = blueprint.run
    own_lines = dict(blueprint.spec.describe(run, packed))
    model = [name, own_lines.pop("model", ""), f"{blueprint.parameters:,} parameters"]
    quantization = own_lines.pop("quantization", "")
    return {
        "model": ", ".join(part for part in model if part),
        "mesh": _describe_mesh(run),
        **own_lines,
        "numerics": f"{run.dtype} matmuls, {run.weight_dtype} weights",
        "quantization": quantization,
        **_describe_adapter(blueprint),
    }


def _describe_adapter(blueprint: Blueprint) -> dict[str, str]:
    if not blueprint.adapter:
        return {}
    lora = blueprint.adapter.lora
    factors = [without_layer_numbers(name) for name in blueprint.shapes if name.endswith(FACTORS[0])]
    modules = sorted({name.removeprefix("layers.").removesuffix(FACTORS[0]) for name in factors})
    text = f"rank {lora.lora_rank}, alpha {lora.lora_alpha:g}, on {', '.join(modules)}"
    if lora.lora_weight_qtype:
        text += f"; the base's projections are in {lora.lora_weight_qtype}"
    return {"adapter": text}


def _describe_mesh(run: Execution) -> str:
    if run.mesh.size == 1:
        return f"1 {run.chip.kind} device"
    axes = " x ".join(f"{axis} {size}" for axis, size in run.mesh.shape.items() if size > 1)
    return f"{run.mesh.size} {run.chip.kind} devices: {axes}"
