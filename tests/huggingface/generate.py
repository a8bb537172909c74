"""Records what transformers computes for each case, so that the other tests need no PyTorch.

python -m tests.huggingface.generate [CASE ...]      rewrites expected/, and prints how far we are from it
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.huggingface import cases, support


def load(folder):
    """transformers' model for a folder, which must hold exactly the tensors that it expects."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def logits_of(model, tokens=support.INPUTS):
    with torch.no_grad():
        return model(torch.tensor(tokens).long(), use_cache=False).logits.numpy()


def losses_of(model):
    tokens, losses = torch.tensor(support.TOKENS).long(), []
    optimizer = torch.optim.AdamW(model.parameters(), cases.RATE, cases.BETAS, cases.EPSILON, cases.DECAY)
    for _ in range(cases.STEPS):
        logits = model(tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def _pack(shapes, tensors):
    """Stores the experts in MXFP4, and gives transformers what its own decoder makes of them."""
    for name in [name for name in shapes if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = shapes.pop(name)
        groups = [experts, outputs, inputs // 32]
        packed = {f"{name}_blocks": [*groups, 16], f"{name}_scales": groups}
        blocks, scales = (torch.tensor(support.random_tensor(*item)) for item in packed.items())
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
        shapes |= packed


def record(options, folder):
    """transformers saves a model, every tensor is made random, and transformers loads and runs it."""
    options = copy.deepcopy(options)
    quantization = options.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    options = json.loads((folder / "config.json").read_text())
    with safetensors.safe_open(folder / "model.safetensors", "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
    tensors = {name: support.random_tensor(name, shape) for name, shape in shapes.items()}
    if quantization:
        _pack(shapes, tensors)
    model = load(support.write_folder(folder, options, tensors))
    if quantization:
        options["quantization_config"] = quantization
    logits = logits_of(model)
    return {"config": options, "tensors": shapes, "losses": losses_of(model)}, logits


def main(names):
    for case in names or cases.ALL:
        with tempfile.TemporaryDirectory() as scratch:
            facts, logits = record(cases.ALL[case], Path(scratch, "theirs"))
            lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items()]
            (support.EXPECTED / f"{case}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
            np.save(support.EXPECTED / f"{case}.npy", logits)
            folder = support.folder_of(case, Path(scratch))
            report = f"{case}: logits {abs(support.our_logits(hf_model=folder) - logits).max():.1e}"
            if case in cases.CASES:
                report += (
                    f", losses {abs(np.subtract(support.our_losses(folder), facts['losses'])).max():.1e}"
                )
            print(report, flush=True)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    main(sys.argv[1:])
