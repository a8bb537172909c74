"""Tune a model with TRL and PEFT on this CPU, and write a line of JSON for each step.

The one argument is a JSON object of settings. Nothing of maxtrain's is imported.
"""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


class Steps(transformers.TrainerCallback):
    """Counts the trained tokens of each batch, and writes them down with each step's time."""

    def __init__(self, file: str):
        self.file = file
        self.tokens = 0
        self.clock = time.perf_counter()

    def count(self, batch: dict[str, torch.Tensor]) -> None:
        is_trained = batch["completion_mask"] == 1 if "completion_mask" in batch else batch["labels"] != -100
        self.tokens += int(is_trained.sum())

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        now = time.perf_counter()
        with open(self.file, "a") as file:
            print(json.dumps({"tokens": self.tokens, "seconds": now - self.clock}), file=file)
        print(f"completed step: {state.global_step - 1}", flush=True)
        self.tokens = 0
        self.clock = now


def main(settings: SimpleNamespace) -> None:
    shared = {
        "output_dir": settings.scratch,
        "use_cpu": True,
        "max_steps": settings.steps,
        "max_length": settings.length,
        "activation_checkpointing": False,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    kind, arguments = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}[
        settings.method
    ]
    steps = Steps(settings.steps_file)

    class Counting(kind):
        def training_step(self, model: Any, inputs: Any, *more: Any) -> torch.Tensor:
            steps.count(inputs)
            return super().training_step(model, inputs, *more)

    adapter = peft.LoraConfig(
        r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    Counting(
        model=transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32),
        args=arguments(**shared | settings.arguments),
        train_dataset=datasets.Dataset.from_json(settings.data, cache_dir=settings.scratch),
        peft_config=adapter if settings.rank else None,
        callbacks=[steps],
    ).train()


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
