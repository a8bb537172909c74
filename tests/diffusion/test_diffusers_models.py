"""Our transformers beside diffusers', on the same folders."""

import copy

import numpy as np
import pytest

from maxtrain import load_model
from maxtrain.api import Field
from maxtrain.errors import CheckpointError
from maxtrain.export_hf import export_hf
from maxtrain.train import train
from tests.diffusion import pipelines
from tests.diffusion.folders import configure, random_inputs, their_prediction
from tests.support import read_metrics

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(("family", "scan"), [("flux", True), ("wan", False), ("schnell", False)])
def test_a_prediction_is_diffusers(request, tmp_path, family, scan):
    if family == "schnell":
        pipeline, folder = pipelines.flux_pipeline(tmp_path, guidance=False), tmp_path
    else:
        pipeline, folder = request.getfixturevalue(family)
    config = configure(hf_model=folder, scan_layers=scan)
    inputs = random_inputs(config)
    expected = their_prediction(pipeline.transformer, inputs)
    np.testing.assert_allclose(load_model(config)(**inputs, return_dict=False), expected, atol=5e-4)


def test_one_prompt_serves_a_batch_of_clips(wan):
    config = configure(hf_model=wan.folder)
    inputs = random_inputs(config)
    inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:1]
    expected = their_prediction(wan.pipeline.transformer, inputs)
    np.testing.assert_allclose(load_model(config)(**inputs), expected, atol=5e-4)


@pytest.mark.parametrize(("source", "target"), [("transformer", ""), ("", "transformer"), ("", "vae")])
def test_an_export_replaces_no_part_of_its_own_pipeline(wan, source, target):
    with pytest.raises(CheckpointError, match="to replace"):
        export_hf(configure(hf_model=wan.folder / source, export_dir=wan.folder / target, dry_run=True))


class Batches:
    """A feed that brings its own noise and levels."""

    def __init__(self, batches):
        self.fields = {
            "noise": Field(batches[0]["noise"].shape[1:], "float32"),
            "sigma": Field((), "float32"),
        }
        self.batches = iter(batches)

    def __next__(self):
        return next(self.batches)

    def position(self):
        return None

    def restore(self, position):
        pass


def their_velocity(transformer, noisy, batch):
    import einops
    import torch

    if "pooled" not in batch:
        return transformer(noisy, 1000 * batch["sigma"], batch["text"]).sample
    packed = transformer(
        einops.rearrange(noisy, "b c 1 (h y) (w x) -> b (h w) (c y x)", y=2, x=2),
        batch["text"],
        batch["pooled"],
        batch["sigma"],
        img_ids=torch.tensor(np.indices((1, 3, 5), np.float32).reshape(3, -1).T),
        txt_ids=torch.zeros(7, 3),
        guidance=torch.full((2,), 3.5),
    ).sample
    return einops.rearrange(packed, "b (h w) (c y x) -> b c 1 (h y) (w x)", h=3, y=2, x=2)


@pytest.mark.parametrize(
    ("family", "size", "shape"),
    [
        ("flux", {"height": 12, "width": 20}, (2, 3, 1, 6, 10)),
        ("wan", {"height": 48, "width": 80, "num_frames": 5}, (2, 5, 2, 6, 10)),
    ],
)
def test_adamw_steps_and_their_average_are_diffusers_and_export_to_a_pipeline(
    request, tmp_path, family, size, shape
):
    import diffusers
    import torch

    pipeline, folder = request.getfixturevalue(family)
    random = np.random.default_rng(0)
    shapes = {"latents": shape, "noise": shape, "text": (2, 7, 28)}
    if family == "flux":
        shapes["pooled"] = (2, 20)
    batches = [
        {name: random.standard_normal(one, np.float32) for name, one in shapes.items()}
        | {"sigma": random.random(2, np.float32)}
        for _ in range(5)
    ]
    optimizer = {"learning_rate": 1e-3, "adam_b2": 0.99, "adam_eps": 1e-6, "adam_weight_decay": 0.1}
    constant = {"warmup_steps_fraction": 0, "learning_rate_final_fraction": 1, "steps": 5}
    config = configure(
        hf_model=folder,
        base_output_directory=tmp_path,
        per_device_batch_size=2,
        max_sequence_length=7,
        ema_decay=0.3,
        **size | optimizer | constant,
    )
    run = train(config, feed=Batches(batches))["run_folder"]

    transformer = copy.deepcopy(pipeline.transformer)
    adamw = torch.optim.AdamW(transformer.parameters(), 1e-3, (0.9, 0.99), 1e-6, 0.1)
    average = diffusers.EMAModel(transformer.parameters(), decay=0.3)
    losses = []
    for batch in batches:
        batch = {name: torch.tensor(x) for name, x in batch.items()}
        level = batch["sigma"].reshape(-1, 1, 1, 1, 1)
        velocity = their_velocity(transformer, (1 - level) * batch["latents"] + level * batch["noise"], batch)
        loss = torch.nn.functional.mse_loss(velocity, batch["noise"] - batch["latents"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(transformer.parameters(), 1)
        adamw.step()
        adamw.zero_grad()
        average.step(transformer.parameters())
        losses.append(loss.item())
    np.testing.assert_allclose([row["learning/loss"] for row in read_metrics(run)], losses, atol=5e-4)

    export_hf(configure(load_parameters_path=run, export_dir=tmp_path / "out"))
    exported = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    average.copy_to(transformer.parameters())
    trained = type(pipeline)(**pipeline.components | {"transformer": transformer})
    arguments = {"num_inference_steps": 3, "max_sequence_length": 7, "output_type": "np", **size}
    found, expected, untrained = (
        one("a red cat", generator=torch.Generator().manual_seed(0), **arguments)[0]
        for one in (exported, trained, pipeline)
    )
    np.testing.assert_allclose(found, expected, atol=5e-4)
    assert np.abs(untrained - expected).max() > 5e-3


@pytest.mark.parametrize("name", ["flux-dev", "wan2.1-1.3b"])
def test_fresh_weights_export_as_a_transformer_alone(tmp_path, monkeypatch, name):
    import diffusers

    monkeypatch.setattr("maxtrain.checkpoints.huggingface.export.SHARD_BYTES", 2_000_000)
    keys = {"model_name": name, "tiny": True, "text_dim": 12}
    kind = export_hf(configure(**keys, export_dir=tmp_path))["model_type"]
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    config = configure(**keys)
    inputs = random_inputs(config)
    expected = their_prediction(getattr(diffusers, kind).from_pretrained(tmp_path), inputs)
    np.testing.assert_allclose(load_model(config)(**inputs), expected, atol=5e-4)
