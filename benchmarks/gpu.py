"""Run the GPU tests, then time dense, MoE and window models, FLUX and WAN on one GPU beside compiled PyTorch.

    python -m benchmarks.gpu --torch PYTHON
    python -m benchmarks.gpu --torch PYTHON --rehearse      # the same path on CPU, at tiny size

maxtrain runs in bfloat16 and fp8, and PyTorch in bfloat16. The sizes suit an H100 with 80 GB;
`key=value` changes them for both.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_targets import format_targets, peak_tflops, targets
from benchmarks.scoreboard import Scoreboard
from benchmarks.stopwatch import Budget
from benchmarks.trainers import Maxtrain, PyTorch
from benchmarks.workload import DIFFUSION_KEYS, SHARED_KEYS, Workload
from maxtrain.errors import MaxtrainError

WORKLOADS = ("gpu_dense", "gpu_moe", "gpu_window")
DIFFUSION_WORKLOADS = ("gpu_flux", "gpu_wan")
REHEARSAL = ("tiny=true", "hardware=cpu", "steps=6", "per_device_batch_size=1")
CHECKOUT = Path(__file__).parents[1]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value")
    add(
        "--torch",
        default=sys.executable,
        metavar="PYTHON",
        help="default: this one; empty leaves PyTorch out",
    )
    add("--only", choices=("language", "diffusion"), help="time one kind of model")
    add("--rehearse", action="store_true", help="run on CPU at tiny size")
    add("--minutes", type=float, default=15, help="cut runs short to end within this time (%(default)g)")
    add("--peak-tflops", type=float, metavar="RATE", help="the card's, for MFU; known for H100, H200, MI300X")
    add("--output", type=Path, default=Path("maxtrain_runs/gpu.json"), help="default: %(default)s")
    return parser.parse_intermixed_args(argv)


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those for the language models and those for FLUX and WAN. A key that both have goes to both."""
    only_language = {*SHARED_KEYS, "synthetic_documents_per_row"} - {*DIFFUSION_KEYS}
    only_diffusion = {*DIFFUSION_KEYS} - {*SHARED_KEYS}
    return (
        [override for override in overrides if override.partition("=")[0] not in only_diffusion],
        [override for override in overrides if override.partition("=")[0] not in only_language],
    )


def run_tests(seconds: float) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    try:
        return subprocess.run(command, cwd=CHECKOUT, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nThe GPU tests were stopped after {seconds:.0f} s.")
        return False


def time_attention(overrides: Sequence[str], seconds: float) -> dict[str, Any]:
    """What `benchmarks.attention` prints; nothing if it fails."""
    command = [sys.executable, "-m", "benchmarks.attention", "gpu_window", *overrides]
    try:
        done = subprocess.run(command, cwd=CHECKOUT, timeout=seconds, stdout=subprocess.PIPE, check=True)
    except subprocess.SubprocessError as error:
        print(f"The attention layer was not timed: {error}")
        return {}
    return json.loads(done.stdout)


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    deadline = time.monotonic() + 60 * options.minutes
    overrides = [*(REHEARSAL if options.rehearse else ["hardware=gpu"]), *options.overrides]
    for_language, for_diffusion = split_overrides(overrides)
    workloads = []
    if options.only != "diffusion":
        workloads += [Workload.load(name, for_language) for name in WORKLOADS]
    if options.only != "language":
        workloads += [Workload.load(name, for_diffusion) for name in DIFFUSION_WORKLOADS]
    ours, peer = Maxtrain(sys.executable), PyTorch(options.torch)
    entries = [(ours, "bfloat16"), (ours, "fp8"), *([(peer, "bfloat16")] if peer.python else [])]
    # PyTorch takes one GPU, and JAX would take them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    board = Scoreboard(options.output, [ours, peer] if peer.python else [ours], workloads[0].keys["hardware"])
    tests_passed = run_tests(seconds=(deadline - time.monotonic()) / 3)
    attention = time_attention(for_language, seconds=(deadline - time.monotonic()) / 5)
    runs = [(workload, *entry) for workload in workloads for entry in entries]
    for done, (workload, trainer, precision) in enumerate(runs):
        # Up to twice an even share of the time left, since some compile far longer than others.
        allowed = math.floor((deadline - time.monotonic()) * min(1, 2 / (len(runs) - done)))
        budget = Budget(first_step_seconds=max(0, allowed - 10), step_seconds=20, timing_seconds=5)
        board.measure(workload, trainer, precision, budget)

    print(board.report())
    peak = options.peak_tflops or peak_tflops(attention.get("kind", ""))
    found = targets(board.rows, board.workloads, attention, peak)
    print(f"\n{format_targets(found)}")
    record = json.loads(options.output.read_text())
    record |= {"attention": attention, "targets": [target._asdict() for target in found]}
    options.output.write_text(json.dumps(record, indent=2) + "\n")

    failed = [f"{row.workload} ({row.label})" for row in board.rows if row.problem]
    if not attention:
        failed.insert(0, "the attention layer")
    if not tests_passed:
        failed.insert(0, "the GPU tests")
    if failed:
        raise MaxtrainError(f"These did not succeed: {'; '.join(failed)}.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except MaxtrainError as error:
        sys.exit(str(error))
