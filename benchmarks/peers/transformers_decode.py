"""Print transformers' median milliseconds per decoding step in bfloat16, for each batch size, as JSON.

Usage: transformers_decode.py MODEL CONTEXT STEPS BATCH...
"""

import inspect
import json
import statistics
import sys
import time

import torch
import transformers


@torch.inference_mode()
def step_milliseconds(model: torch.nn.Module, batch: int, context: int, steps: int) -> float:
    """A bare loop, which is a little faster than `generate`."""
    output, times = model(torch.randint(model.config.vocab_size, (batch, context)), logits_to_keep=1), []
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for _ in range(2 + steps):
        start = time.perf_counter()
        output = model(output.logits.argmax(-1), **{name: output[name]})
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1e3


if __name__ == "__main__":
    context, steps, *batches = map(int, sys.argv[2:])
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
    print(json.dumps([step_milliseconds(model, batch, context, steps) for batch in batches]))
