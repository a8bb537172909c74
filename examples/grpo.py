"""A tiny model learns to pick the largest digit from rewards alone: python examples/grpo.py [PLOT.png]

It starts from random weights, and never sees an answer. Drawing the plot needs matplotlib.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from maxtrain import pyconfig
from maxtrain.train import train

KEYS = {
    "tiny": True,
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "head_dim": 16,
    "tokenizer_type": "bytes",
    "vocab_size": 258,
    "dtype": "float32",
    "remat_policy": "none",
    "max_prefill_predict_length": 6,
    "max_target_length": 7,
    "reward_functions_path": __file__,
    "reward_functions": "is_largest,is_in_prompt",
    "batch_size": 16,
    "rl.num_generations": 8,
    "per_device_batch_size": 128,
    "rl.grpo_beta": 0.2,
    "decode_sampling_top_k": 0,
    "decode_sampling_temperature": 1,
    "learning_rate": 3e-3,
    "steps": 200,
    "eval_interval": 200,
    "num_test_batches": -1,
    "log_period": 50,
}


def is_largest(completions, answer, **columns):
    return [float(completion == right) for completion, right in zip(completions, answer, strict=True)]


def is_in_prompt(prompts, completions, **columns):
    """Partial credit, which keeps the model from settling on the commonest answer."""
    pairs = zip(prompts, completions, strict=True)
    return [0.5 * (completion.isdigit() and completion in prompt) for prompt, completion in pairs]


def write_prompts(file, numbers):
    file.write_text(json.dumps([{"prompt": f"{digits}>", "answer": max(digits)} for digits in numbers]))
    return file


def main(**keys):
    """Returns each step's metrics."""
    numbers = [f"{number:04}" for number in range(10_000)]
    random.Random(0).shuffle(numbers)
    with tempfile.TemporaryDirectory() as folder:
        data = {
            "dataset_path": write_prompts(Path(folder, "train.json"), numbers[200:]),
            "eval_dataset_path": write_prompts(Path(folder, "held_out.json"), numbers[:200]),
        }
        results = train(pyconfig.initialize(["grpo", "rl.yml"], **KEYS | data | keys))
    lines = Path(results["run_folder"], "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def plot(rows, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for name in ("rl/reward", "rl/rewards/is_largest", "rl/no_signal_fraction"):
        axes.plot([row[name] for row in rows], label=name, linewidth=1)
    axes.set(xlabel="step", title="A tiny model learns to pick the largest of four digits by GRPO")
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    rows = main()
    print(f"The mean reward went from {rows[0]['rl/reward']:.2f} to {rows[-1]['rl/reward']:.2f}, of 1.5.")
    print(f"{rows[-1]['eval/rewards/is_largest']:.1%} of its answers to held-out prompts are right.")
    if len(sys.argv) > 1:
        plot(rows, sys.argv[1])
