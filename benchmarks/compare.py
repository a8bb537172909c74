"""Time maxtrain, transformers under `torch.compile`, and MaxText on the same workloads, on this CPU.

    python -m benchmarks.compare --torch PYTHON --maxtext PYTHON
    python -m benchmarks.compare moe num_experts=64 --torch PYTHON
    python -m benchmarks.compare flux wan --torch PYTHON

Each runs alone, in its own process, in each precision. A peer then runs its faster precision again
with glibc told to keep freed memory ("allocator"). `key=value` changes the workload for every trainer.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.scoreboard import Row, Scoreboard
from benchmarks.stopwatch import Budget
from benchmarks.trainers import MaxText, Maxtrain, PyTorch, Trainer
from benchmarks.workload import Workload
from maxtrain.errors import MaxtrainError

WORKLOADS = ("dense", "moe", "window")
PRECISIONS = ("bfloat16", "float32")
HOPELESS = 4  # A precision whose bare matmul is this many times slower cannot be a trainer's best.


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="WORKLOAD | key=value", help=f"default: {' '.join(WORKLOADS)}")
    add("--maxtrain", default=sys.executable, metavar="PYTHON", help="default: this one; empty leaves it out")
    add(
        "--torch",
        metavar="PYTHON",
        help="an interpreter with torch, transformers and, for flux and wan, diffusers",
    )
    add(
        "--maxtext", metavar="PYTHON", help="an interpreter with maxtext; needs the right to run `unshare -n`"
    )
    add("--maxtrain-key", action="append", default=[], metavar="KEY=VALUE", help="for maxtrain alone")
    add("--maxtext-key", action="append", default=[], metavar="KEY=VALUE", help="for MaxText alone")
    add(
        "--precision",
        action="append",
        choices=PRECISIONS,
        help="run it however slow; default: both, if viable",
    )
    add(
        "--seconds",
        type=float,
        default=Budget.timing_seconds,
        help="time to spend on a run's steps (%(default)g)",
    )
    add(
        "--step-limit",
        type=float,
        default=Budget.step_seconds,
        help="give up on a longer step (%(default)g s)",
    )
    add("--output", type=Path, default=Path("maxtrain_runs/compare.json"), help="default: %(default)s")
    return parser.parse_intermixed_args(argv)


def race(
    board: Scoreboard, workload: Workload, trainer: Trainer, precisions: Sequence[str], budget: Budget
) -> None:
    """Add one trainer's rows. With no precision named, one that the machine only emulates is passed over."""
    rates = board.matmul_gflops[trainer.name]
    rows = []
    for precision in precisions or PRECISIONS:
        slowdown = max(rates.values()) / rates[precision]
        if slowdown > HOPELESS and not precisions:
            problem = f"not run: matmul {slowdown:.0f}x slower"
            board.add(Row(workload.name, trainer.name, precision, problem=problem))
        else:
            rows.append(board.measure(workload, trainer, precision, budget))
    best = max(rows, key=lambda row: row.tokens_per_second)
    if not isinstance(trainer, Maxtrain) and not best.problem:
        board.measure(workload, trainer, best.precision, budget, keep_freed_memory=True)


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    overrides = ["hardware=cpu", "steps=12", *(word for word in options.words if "=" in word)]
    names = [word for word in options.words if "=" not in word] or WORKLOADS
    workloads = [Workload.load(name, overrides) for name in names]
    everyone = (
        Maxtrain(options.maxtrain, options.maxtrain_key),
        PyTorch(options.torch),
        MaxText(options.maxtext, options.maxtext_key),
    )
    trainers = [trainer for trainer in everyone if trainer.python]
    if not trainers:
        raise MaxtrainError("Nothing to time: name an interpreter with --maxtrain, --torch or --maxtext.")
    budget = Budget(timing_seconds=options.seconds, step_seconds=options.step_limit)
    board = Scoreboard(options.output, trainers, workloads[0].keys["hardware"])
    for workload in workloads:
        for trainer in trainers:
            race(board, workload, trainer, options.precision or (), budget)
    print(board.report())


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except MaxtrainError as error:
        sys.exit(str(error))
