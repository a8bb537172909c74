"""Builds the tiny Hugging Face folders without PyTorch, and runs our model on them.

`expected/<case>.json` holds the config.json that transformers saved, the names and shapes of the tensors that
it saved, and its losses; `expected/<case>.npy` holds its logits. A tensor's values follow from its name.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from maxtrain import load_model, pyconfig
from tests.huggingface import cases

EXPECTED = Path(__file__).with_name("expected")
# Id 0 is Gemma's padding, whose embedding transformers does not train.
TOKENS = np.random.RandomState(0).randint(1, cases.VOCAB, (cases.BATCH, cases.LENGTH + 1)).astype(np.int32)
INPUTS = TOKENS[:, :-1]


def random_tensor(name, shape):
    """No weight is left at a value that would hide its misuse. `RandomState` never changes."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("_blocks"):
        return random.randint(0, 256, shape).astype(np.uint8)
    if name.endswith("_scales"):
        return random.randint(121, 125, shape).astype(np.uint8)
    values = random.standard_normal(shape)
    if len(shape) > 1 or name.endswith("bias"):
        return np.asarray(0.2 * values, np.float32)
    return np.asarray(1 + 0.3 * values, np.float32)


def recorded(case):
    return json.loads((EXPECTED / f"{case}.json").read_text())


def expected_logits(case):
    return np.load(EXPECTED / f"{case}.npy")


def tensors_of(case):
    return {name: random_tensor(name, shape) for name, shape in recorded(case)["tensors"].items()}


def write_folder(folder, options, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(options))
    if tensors is not None:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def folder_of(case, parent):
    return write_folder(parent / case, recorded(case)["config"], tensors_of(case))


def configure(**keys):
    return pyconfig.initialize(["test", "base.yml"], **{"dtype": "float32", **keys})


def our_logits(tokens=INPUTS, **keys):
    return np.asarray(load_model(configure(**keys))(tokens))


def our_losses(folder, **keys):
    """The loss before each of a few AdamW steps on one batch."""
    from maxtrain.checkpoints.sources import WeightSettings, weight_source
    from maxtrain.config.building import mesh_for
    from maxtrain.training.assembly import build_step

    config = configure(
        hf_model=folder,
        per_device_batch_size=cases.BATCH,
        max_target_length=cases.LENGTH,
        adam_b1=cases.BETAS[0],
        adam_b2=cases.BETAS[1],
        adam_eps=cases.EPSILON,
        adam_weight_decay=cases.DECAY,
        gradient_clipping_threshold=1.0,
        remat_policy="none",
        **keys,
    )
    step = build_step(config, mesh_for(config))
    state = step.fresh_state(weight_source(WeightSettings.of(config)).read(step.blueprint))
    positions = np.broadcast_to(np.arange(cases.LENGTH), INPUTS.shape)
    batch = step.batch.to_devices(
        {"inputs": INPUTS, "targets": TOKENS[:, 1:], "segment_ids": INPUTS * 0 + 1, "positions": positions}
    )
    compiled, losses = step.lower().compile(), []
    for number in range(cases.STEPS):
        state, metrics = compiled(state, {}, batch, np.int32(number), np.float32(cases.RATE))
        losses.append(float(metrics["loss"]))
    return losses
