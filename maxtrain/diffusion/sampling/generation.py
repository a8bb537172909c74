"""The work of the generate command. The text encoder and the transformer are each freed once used."""

from typing import Any

from tqdm import tqdm

from maxtrain.api import Config
from maxtrain.checkpoints.sources import WeightSettings, weight_source
from maxtrain.config.building import blueprint_for, mesh_for, model_name_of
from maxtrain.config.weights import check_no_run_is_meant
from maxtrain.diffusion.encoders.choice import autoencoder_for, describe_encoders, text_encoder_for
from maxtrain.diffusion.sampling.denoiser import Denoiser, decoded
from maxtrain.diffusion.sampling.output import Output
from maxtrain.diffusion.sampling.request import Request
from maxtrain.models.summary import describe_model, format_summary
from maxtrain.runtime import process
from maxtrain.runtime.memory import MemoryBudget, bytes_per_device


def run_generation(config: Config) -> dict[str, Any]:
    check_no_run_is_meant(config, "sample from")
    output = Output.of(config)
    if process.is_leader():
        output.check_place()
    request = Request(config)
    mesh = mesh_for(config)
    blueprint = blueprint_for(config, mesh)
    denoiser = Denoiser(blueprint, request, config.per_device_batch_size)
    source = weight_source(WeightSettings.of(config))
    budget = MemoryBudget.of(config)
    needs = {"weights": bytes_per_device(blueprint.shapes), "activations": denoiser.activation_bytes()}
    summary = describe_model(model_name_of(config), blueprint, packed=False) | {
        "weights": source.describe(),
        "encoders": describe_encoders(config),
        "prompt": f"those of {config.prompts_file}" if config.prompts_file else ascii(config.prompt),
        "samples": request.describe(),
        "output": output.describe(),
        "memory": budget.describe(mesh, needs),
    }
    process.say(format_summary(summary))
    for notice in request.notices():
        process.warn(notice)
    if config.dry_run:
        return {"parameters": blueprint.parameters}
    budget.check(mesh, needs)

    # It is small, and a fault in its files should not wait to be found.
    autoencoder = autoencoder_for(config)
    texts = request.encode(text_encoder_for(config))
    with _progress("sampling", denoiser.steps, "step") as bar:
        latents = denoiser(source.read(blueprint), texts, after_step=bar.update)
    files = []
    if process.is_leader():
        clips = _progress("decoding", request.count, "sample", decoded(autoencoder, latents))
        files = output.write(clips, request.columns, request.has_frames)
    files = process.gather(files)[0]  # No process goes on before they are whole.
    return {"files": files, "prompts": request.prompts, "samples": request.count}


def _progress(label: str, total: int, unit: str, items: Any = None) -> tqdm:
    """Shown on the leader's terminal."""
    return tqdm(items, label, total, leave=False, unit=unit, disable=None if process.is_leader() else True)
