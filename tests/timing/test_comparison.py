"""The side-by-side scripts in `benchmarks/`: their arithmetic, their limits and their fairness."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest

from benchmarks import gpu, gpu_targets, trainers
from benchmarks.scoreboard import Row, table
from benchmarks.stopwatch import Budget, Timing, time_steps
from benchmarks.workload import Workload
from maxtrain import pyconfig
from maxtrain.errors import ConfigError


def test_the_step_time_is_the_median_gap_after_warm_up():
    timing = Timing(
        [30.0, 39.0, 41.0, 44.0, 52.0], peak_gb=1, contention=0, problem="", failed=False, output=""
    )
    assert (timing.first_step_seconds, timing.step_seconds) == (30.0, 3.0)


@pytest.mark.parametrize(
    ("arrivals", "now", "resident_gb", "problem"),
    [
        ([], 99, 1, ""),
        ([], 101, 1, "no step within 100 s"),
        ([95], 104, 1, ""),
        ([95], 106, 1, "over 10 s a step"),
        ([95], 96, 9, "over 8 GB of memory"),
    ],
)
def test_a_run_that_passes_a_limit_is_reported_as_such(arrivals, now, resident_gb, problem):
    budget = Budget(first_step_seconds=100, step_seconds=10, memory_gb=8)
    assert budget.overrun(arrivals, now, resident_gb) == problem


def test_a_run_is_stopped_once_its_time_is_spent_and_two_steps_are_measured():
    endless = "while True: print('completed step: 0,')"
    timing = time_steps([sys.executable, "-c", endless], {}, Budget(timing_seconds=0))
    assert (len(timing.gaps), timing.problem) == (2, "")


def test_the_last_line_of_a_run_that_ends_by_itself_is_not_timed():
    timing = time_steps([sys.executable, "-c", "print('completed step: 0,\\n' * 6)"], {}, Budget())
    assert (len(timing.arrivals), timing.problem) == (5, "")


def test_a_trainer_that_fails_gets_no_figure():
    failing = "print('completed step: 0,\\n' * 5); raise SystemExit(3)"
    timing = time_steps([sys.executable, "-c", failing], {}, Budget())
    assert (timing.step_seconds, timing.problem) == (None, "failed with status 3")


def test_ratios_are_to_the_fastest_maxtrain_row_of_the_same_workload():
    rows = [
        Row("dense", "maxtrain", "bfloat16", tokens_per_second=600, first_step_seconds=1),
        Row("dense", "maxtrain", "float32", tokens_per_second=900, first_step_seconds=1),
        Row("moe", "maxtrain", "float32", tokens_per_second=5000, first_step_seconds=1),
        Row("dense", "PyTorch", "float32", tokens_per_second=400, first_step_seconds=1),
    ]
    assert "2.25x" in table(rows).splitlines()[-1]


def test_an_override_that_only_maxtrain_would_follow_is_refused():
    with pytest.raises(ConfigError, match="cannot follow `opt_type=sgd`"):
        Workload.load("dense", ["opt_type=sgd"])


def test_flops_count_only_the_keys_in_the_window():
    workload = Workload.load("window", [])
    weights = 4 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 1024) + 256 * 8192
    keys_seen = sum(min(position + 1, 256) for position in range(4096)) / 4096
    assert workload.flops_per_token == pytest.approx(6 * weights + 4 * 12 * 256 * keys_seen)


def test_the_gpu_workloads_are_packed_and_count_only_the_keys_within_a_document():
    packed, whole = (Workload.load("gpu_dense", [f"synthetic_documents_per_row={n}"]) for n in (3, 1))
    assert packed == dataclasses.replace(Workload.load("gpu_dense", []), arguments=packed.arguments)
    assert [(len(row), sum(row)) for row in packed.documents] == [(3, 4096)] * 4
    pairs_across = sum(a * b + a * c + b * c for a, b, c in packed.documents) / (4 * 4096)
    assert whole.flops_per_token - packed.flops_per_token == pytest.approx(4 * 12 * 4096 * pairs_across)


def test_the_gpu_benchmark_gives_each_kind_of_model_the_overrides_that_it_follows():
    for_language, for_diffusion = gpu.split_overrides(["steps=3", "vocab_size=512", "resolution=64"])
    assert (for_language, for_diffusion) == (["steps=3", "vocab_size=512"], ["steps=3", "resolution=64"])
    tokens = [Workload.load(name, []).tokens_per_step for name in gpu.DIFFUSION_WORKLOADS]
    assert tokens == [8 * (32 * 32 + 512), 21 * 30 * 52]


def test_the_gpu_targets_follow_from_the_rows():
    dense = Workload.load("gpu_dense", [])
    speed = 0.5 * 989e12 / dense.flops_per_token
    rows = [
        Row("gpu_dense", "maxtrain", "bfloat16", tokens_per_second=speed),
        Row("gpu_dense", "maxtrain", "fp8", tokens_per_second=1.4 * speed),
        Row("gpu_dense", "PyTorch", "bfloat16", problem="failed"),
    ]
    peak = gpu_targets.peak_tflops("NVIDIA H100 80GB HBM3")
    found = gpu_targets.targets(rows, {"gpu_dense": dense}, {"window": 2, "global": 5}, peak)
    assert [target.measured for target in found] == pytest.approx([0.5, None, 1.4, None, 2.5])
    verdicts = [line.split("|")[-2].strip() for line in gpu_targets.format_targets(found).splitlines()[2:]]
    assert verdicts == ["missed", "not measured", "met", "not measured", "met"]


@pytest.mark.parametrize(("kind", "format"), [("gfx942", "nanoo_fp8"), ("gfx950", "fp8"), ("cuda", "fp8")])
def test_each_gpu_is_timed_in_its_own_fp8(monkeypatch, kind, format):
    monkeypatch.setattr(trainers, "find_accelerators", lambda: [kind])
    assert f"quantization={format}" in trainers.Maxtrain("python").command(
        Workload.load("dense", []), "fp8", ""
    )


@pytest.mark.torch
def test_the_pytorch_peer_keeps_packed_documents_apart():
    import torch

    from benchmarks.peers.transformers_train import build_model, positions_of

    keys = Workload.load("gpu_dense", ["tiny=true"]).keys | {"dtype": "float32", "documents": [[3, 5]]}
    keys = SimpleNamespace(**keys)
    model, tokens = build_model(keys, "cpu"), torch.arange(8)[None]
    packed = model(input_ids=tokens, position_ids=positions_of(keys, "cpu")).logits
    torch.testing.assert_close(packed[:, 3:], model(input_ids=tokens[:, 3:]).logits)


@pytest.mark.torch
@pytest.mark.parametrize("name", ["dense", "moe", "window"])
def test_the_pytorch_peer_has_as_many_parameters_as_maxtrain(name):
    import jax
    from flax import nnx

    from benchmarks.peers.transformers_train import build_model
    from maxtrain import load_model

    workload = Workload.load(name, ["tiny=true"])
    ours = nnx.state(load_model(pyconfig.initialize(["test", *workload.arguments])), nnx.Param)
    theirs = build_model(SimpleNamespace(**workload.keys, dtype="bfloat16"), "cpu")
    assert sum(weight.numel() for weight in theirs.parameters()) == sum(x.size for x in jax.tree.leaves(ours))
