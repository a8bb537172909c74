"""Small GRPO runs, and rewards for them. The runs name this file as `reward_functions_path`."""

import json
from pathlib import Path

from maxtrain import pyconfig
from tests.support import MICRO

KEYS = MICRO | {
    "tiny": True,
    "dtype": "float32",
    "base_num_decoder_layers": 1,
    "tokenizer_type": "bytes",
    "max_target_length": 16,
    "max_prefill_predict_length": 11,
    "per_device_batch_size": 8,
    "batch_size": 2,
    "rl.num_generations": 3,
    "reward_functions_path": __file__,
    "reward_functions": "low_bytes",
    "enable_tensorboard": False,
}


def rl(**keys):
    return pyconfig.initialize(["test", "rl.yml"], **KEYS | keys)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_samples(run_folder):
    return [json.loads(line) for line in Path(run_folder, "samples.jsonl").read_text().splitlines()]


def low_bytes(completion_ids, **columns):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def fails_at_step_two(completions, trainer_state):
    return [1 / (2 - trainer_state.global_step)] * len(completions)
