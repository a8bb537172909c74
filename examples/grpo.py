"""A tiny model learns to add digits from rewards alone, by GRPO: python examples/grpo.py [PLOT.png]

It starts from random weights, and never sees an answer. Drawing the plot needs matplotlib.
"""

import json
import sys
import tempfile
from pathlib import Path

from maxtrain import pyconfig
from maxtrain.train import train

KEYS = {
    "tiny": True,
    "tokenizer_type": "bytes",
    "vocab_size": 258,
    "dtype": "float32",
    "max_prefill_predict_length": 6,
    "max_target_length": 7,
    "reward_functions_path": __file__,
    "reward_functions": "is_digit,is_right",
    "batch_size": 8,
    "rl.num_generations": 16,
    "per_device_batch_size": 128,
    "rl.grpo_beta": 0,
    "decode_sampling_top_k": 0,
    "decode_sampling_temperature": 1,
    "learning_rate": 1e-3,
    "steps": 300,
    "num_epoch": 100,
    "log_period": 50,
}


def is_digit(completions, **columns):
    return [0.1 * completion.isdigit() for completion in completions]


def is_right(completions, answer, **columns):
    return [float(completion == right) for completion, right in zip(completions, answer, strict=True)]


def main(**keys):
    """Returns each step's metrics."""
    sums = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(5) for b in range(5)]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "sums.json")
        data.write_text(json.dumps(sums))
        results = train(pyconfig.initialize(["grpo", "rl.yml"], dataset_path=data, **KEYS | keys))
    lines = Path(results["run_folder"], "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def plot(rows, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for name in ("rl/reward", "rl/no_signal_fraction"):
        axes.plot([row[name] for row in rows], label=name, linewidth=1)
    axes.set(xlabel="step", title="A tiny model learns to add by GRPO")
    axes.legend()
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    rows = main()
    print(f"The mean reward went from {rows[0]['rl/reward']:.2f} to {rows[-1]['rl/reward']:.2f}, of 1.1.")
    if len(sys.argv) > 1:
        plot(rows, sys.argv[1])
