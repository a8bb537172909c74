"""Time LoRA SFT and DPO beside TRL, on this CPU, with a real model and real conversations.

    python -m benchmarks.post_training --torch PYTHON --sft gsm8k.jsonl --dpo pairs.jsonl

`--sft` takes rows of `question` and `answer`, and `--dpo` rows of `prompt`, `chosen` and `rejected`.
Each trainer runs alone, in its own process, once for each of its settings. All read the rows in order.
"""

import argparse
import dataclasses
import itertools
import json
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.stopwatch import Budget, time_steps
from benchmarks.trainers import KEEP_FREED_MEMORY, PEERS
from maxtrain.timing.machine import describe_cpu
from maxtrain.timing.table import format_table

RANK = 16
BUDGET = Budget(first_step_seconds=900, step_seconds=600, timing_seconds=math.inf)


@dataclasses.dataclass(frozen=True)
class Job:
    method: str
    rows: int  # that are taken from the file
    length: int
    batch: int  # packed rows, or pairs
    warmup_steps: int
    timed_steps: int

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps


JOBS = {
    "sft": Job("sft", rows=400, length=1024, batch=1, warmup_steps=2, timed_steps=6),
    # The second epoch is timed, so that each size of batch has been compiled.
    "dpo": Job("dpo", rows=12, length=512, batch=4, warmup_steps=3, timed_steps=3),
}
OURS = {
    "float32": ["dtype=float32", "remat_policy=none"],
    "float32, remat": ["dtype=float32", "remat_policy=minimal_with_context"],
    "bfloat16": ["dtype=bfloat16", "remat_policy=none"],
}


def trl_settings(job: Job, bf16: bool) -> dict[str, dict[str, Any]]:
    """Ways to take the same step. On a CPU, TRL's padding-free batches attend over the whole row."""
    if job.method == "sft":
        ways = {
            "packed": {"packing": True, "per_device_train_batch_size": job.batch},
            "one by one": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5 * job.batch},
        }
    else:
        ways = {
            "padded": {"per_device_train_batch_size": job.batch},
            "one by one": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": job.batch},
        }
    first = next(iter(ways))
    ways[f"{first}, compiled"] = ways[first] | {"torch_compile": True}
    return {name: arguments | {"bf16": bf16} for name, arguments in ways.items()}


@dataclasses.dataclass(frozen=True)
class Result:
    method: str
    trainer: str
    settings: str
    tokens_per_second: float  # of trained tokens
    peak_gb: float
    contention: float
    problem: str


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--torch", metavar="PYTHON", help="an interpreter with trl and peft")
    add("--sft", type=Path, metavar="FILE")
    add("--dpo", type=Path, metavar="FILE")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--bf16", action="store_true", help="TRL computes in bfloat16, for a processor that has it")
    add("--only", action="append", metavar="SETTINGS", help="the names of the settings to run; default: all")
    add("--maxtrain-key", action="append", default=[], metavar="KEY=VALUE", help="for maxtrain alone")
    add("--output", type=Path, default=Path("maxtrain_runs/post_training.json"), help="default: %(default)s")
    return parser.parse_args(argv)


def write_rows(job: Job, source: Path, file: Path) -> None:
    """In the form in which TRL trains on the replies alone, whatever the template."""
    with source.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, job.rows)]
    if job.method == "sft":
        rows = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "completion": [{"role": "assistant", "content": row["answer"]}],
            }
            for row in rows
        ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def our_command(job: Job, model: str, data: Path, steps_file: Path) -> list[str]:
    keys = {
        "hf_model": model,
        "dataset_path": data,
        "hardware": "cpu",
        "steps": job.steps,
        "num_epoch": 2,
        "enable_data_shuffling": False,
        "max_target_length": job.length,
        "per_device_batch_size": job.batch,
        "lora.enable_lora": True,
        "lora.lora_rank": RANK,
        "lora.lora_alpha": 2 * RANK,
        "enable_checkpointing": False,
        "enable_tensorboard": False,
        "base_output_directory": steps_file.parent,
        "metrics_file": steps_file,
    }
    arguments = [f"{key}={value}" for key, value in keys.items()]
    return [sys.executable, "-m", "maxtrain.train", f"{job.method}.yml", *arguments]


def tokens_and_seconds(row: Mapping[str, float]) -> tuple[float, float]:
    """Of one step, from either trainer's own record."""
    if "tokens" in row:
        return row["tokens"], row["seconds"]
    tokens = row["learning/total_weights"] * row.get("learning/tokens_per_pair", 1)
    return tokens, row["perf/step_time_seconds"]


def measure(
    job: Job, trainer: str, settings: str, command: Sequence[str], env: Mapping[str, str], steps_file: Path
) -> Result:
    steps_file.unlink(missing_ok=True)
    timing = time_steps(command, env, BUDGET)
    rate = 0.0
    if timing.problem:
        print(timing.output[-2000:], file=sys.stderr)
    else:
        rows = steps_file.read_text().splitlines()[job.warmup_steps :]
        tokens, seconds = zip(*(tokens_and_seconds(json.loads(row)) for row in rows), strict=True)
        rate = sum(tokens) / sum(seconds)
    result = Result(job.method, trainer, settings, rate, timing.peak_gb, timing.contention, timing.problem)
    print(result, flush=True)
    return result


def race(job: Job, source: Path, options: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    data = scratch / f"{job.method}.jsonl"
    steps_file = scratch / "steps.jsonl"
    write_rows(job, source, data)
    for name, keys in OURS.items():
        if name in (options.only or OURS):
            command = [*our_command(job, options.model, data, steps_file), *keys, *options.maxtrain_key]
            yield measure(job, "maxtrain", name, command, {}, steps_file)

    ways = trl_settings(job, options.bf16) if options.torch else {}
    for name, arguments in ways.items():
        if name not in (options.only or ways):
            continue
        settings = {"method": job.method, "steps": job.steps, "length": job.length, "rank": RANK}
        settings |= {"model": options.model, "data": str(data), "arguments": arguments}
        settings |= {"scratch": str(scratch), "steps_file": str(steps_file)}
        command = [options.torch, str(PEERS / "trl_train.py"), json.dumps(settings)]
        env = {"HF_HUB_DISABLE_TELEMETRY": "1", **KEEP_FREED_MEMORY}
        yield measure(job, "TRL", name, command, env, steps_file)


def report(results: Sequence[Result]) -> str:
    rows = []
    for result in results:
        ours = [one for one in results if one.method == result.method and one.trainer == "maxtrain"]
        best = max((one.tokens_per_second for one in ours), default=0)
        is_peer = result.trainer != "maxtrain" and result.tokens_per_second
        rows.append(
            (
                result.method,
                f"{result.trainer}, {result.settings}",
                result.problem or f"{result.tokens_per_second:.1f}",
                f"{best / result.tokens_per_second:.2f}x" if is_peer else "",
                f"{result.peak_gb:.2f}",
            )
        )
    return format_table(("method", "trainer", "trained tokens/s", "maxtrain is", "peak GB"), rows)


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    files = {method: getattr(options, method) for method in JOBS if getattr(options, method)}
    if not files:
        sys.exit("Nothing to time: name a file with --sft or --dpo.")
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as scratch:
        for method, file in files.items():
            results += race(JOBS[method], file, options, Path(scratch))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    record = {"cpu": describe_cpu(), "results": [dataclasses.asdict(result) for result in results]}
    options.output.write_text(json.dumps(record, indent=1))
    print(report(results))


if __name__ == "__main__":
    main(sys.argv[1:])
