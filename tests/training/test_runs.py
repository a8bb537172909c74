"""Whole runs: what they print and write, and how they stop and resume."""

import json
import os
import re
import signal
import subprocess

import pytest

from maxtrain import pyconfig
from maxtrain.checkpoints.run_folder import RunFolder, RunSettings
from maxtrain.errors import CheckpointError, ConfigError, DataError, Diverged
from maxtrain.train import train
from maxtrain.training.callbacks.tensorboard import EventWriter
from tests.support import MICRO, ROOT, command, command_line, micro, read_metrics

METRICS = {
    "learning": "loss total_weights grad_norm raw_grad_norm param_norm current_learning_rate moe_lb_loss",
    "perf": "step_time_seconds per_device_tflops per_device_tflops_per_sec per_device_tokens_per_sec",
}
QUICK_TO_TRACE = {"base_num_decoder_layers": 1, "remat_policy": "none"}  # Each process traces its step anew.
STEP_LINE = (
    r"completed step: (\d+), seconds: [\d.]+, TFLOP/s/device: [\d.]+, Tokens/s/device: [\d.]+, "
    r"total_weights: \d+, loss: ([\d.]+)"
)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """An epoch of it is about five steps."""
    path = tmp_path_factory.mktemp("data") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": f"document {n} " * (n % 3 + 1)}) + "\n" for n in range(13)))
    return path


@pytest.fixture
def keys(tmp_path, text):
    return {
        **MICRO,
        "tiny": True,
        "base_output_directory": str(tmp_path),
        "run_name": "run",
        "dataset_path": str(text),
        "tokenizer_type": "bytes",
        "num_epoch": 1000,
        "dropout_rate": 0.1,
        "learning_rate_schedule_steps": 2000,
        "warmup_steps_fraction": 0,
    }


def run(keys, **changes):
    return train(pyconfig.initialize(["test", "base.yml"], **{**keys, **changes}))


def losses(folder):
    return [(row["step"], row["learning/loss"]) for row in read_metrics(folder)]


def saved_steps(folder):
    return sorted(int(name) for name in os.listdir(folder / "checkpoints") if name.isdigit())


def test_a_run_prints_and_writes_what_scripts_rely_on(keys, tmp_path, capsys):
    results = tmp_path / "results.json"
    extras = {"profiler": "xplane", "profiler_steps": 1, "max_num_checkpoints_to_keep": 2}
    run(keys, steps=6, checkpoint_period=2, results_file=str(results), **extras)
    folder, output = tmp_path / "run", capsys.readouterr().out
    rows = read_metrics(folder)
    assert re.findall(STEP_LINE, output) == [
        (str(n), f"{row['learning/loss']:.3f}") for n, row in enumerate(rows)
    ]
    assert rows[5].keys() >= {f"{group}/{name}" for group in METRICS for name in METRICS[group].split()}
    per_layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
    expected = {"parameters": 2 * per_layer + 2 * 300 * 32 + 32, "steps": 6, "loss": rows[5]["learning/loss"]}
    assert json.loads(results.read_text()).items() >= expected.items()
    assert saved_steps(folder) == [4, 5]
    assert list(folder.glob("tensorboard/**/*.xplane.pb"))
    assert next(folder.glob("tensorboard/events.*")).read_bytes().count(b"learning/loss") == 6
    assert pyconfig.initialize(["test", folder / "config.yml"]).steps == 6
    assert f"The results are in {folder}" in output


def test_twelve_steps_equal_three_runs_of_four_across_an_epochs_end(keys, tmp_path):
    run(keys, run_name="whole", steps=12)
    for steps in (4, 8, 12, 12):
        run(keys, steps=steps)
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")

    run(keys, run_name="fork", steps=12, load_full_state_path=str(tmp_path / "run/checkpoints/7"))
    assert losses(tmp_path / "fork") == losses(tmp_path / "whole")[8:]


def test_another_architecture_or_a_second_process_is_refused_and_damages_nothing(keys, tmp_path):
    run(keys, steps=2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(CheckpointError, match="base_mlp_dim was 48 and is 64"):
        run(keys, steps=4, base_mlp_dim=64)
    with (
        RunFolder(RunSettings.of(micro(**keys))).locked(),
        pytest.raises(CheckpointError, match="Another process"),
    ):
        run(keys, steps=4)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_nan_stops_the_run_and_leaves_the_last_good_checkpoint(keys, tmp_path):
    run(keys, steps=2)
    with pytest.raises(Diverged, match="last good checkpoint is step 1"):
        run(keys, steps=9, learning_rate=1e38, checkpoint_period=1)
    assert saved_steps(tmp_path / "run") == [0, 1]
    run(keys, steps=4)
    assert [step for step, loss in losses(tmp_path / "run") if loss < 7] == [0, 1, 2, 3]


def test_tensorboard_reads_the_events_and_forgets_those_past_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, steps, loss in (("a", range(200), 1.5), ("b", range(150, 160), 1e99)):
        (tmp_path / name).mkdir()
        writer = EventWriter(tmp_path / name, steps[0])
        for step in steps:
            writer.add(step, {"learning/loss": loss, "learning/total_weights": step})
        writer.close()
        next((tmp_path / name).iterdir()).rename(tmp_path / f"events.out.tfevents.{name}")
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in events.Scalars("learning/loss")] == [1.5] * 150 + [float("inf")] * 10
    assert [(event.step, event.value) for event in events.Scalars("learning/total_weights")] == [
        (n, n) for n in range(160)
    ]


def test_a_metrics_file_that_holds_something_else_is_left_alone(keys, text):
    before = text.read_bytes()
    with pytest.raises(CheckpointError, match="metrics_file"):
        run(keys, steps=1, metrics_file=str(text))
    assert text.read_bytes() == before


def test_data_without_a_target_is_a_failure(keys, tmp_path):
    (tmp_path / "short.jsonl").write_text('{"tokens": [5]}\n')
    with pytest.raises(DataError, match="nothing to predict"):
        run(keys, dataset_path=str(tmp_path / "short.jsonl"), num_epoch=1)


def test_a_model_that_cannot_fit_is_refused_but_can_be_described(tmp_path):
    config = ["test", "base.yml", "model_name=llama3.1-405b", f"base_output_directory={tmp_path}"]
    with pytest.raises(ConfigError, match=r"(?s)needs about [\d,.]+ GB.*tiny=true"):
        train(pyconfig.initialize(config))
    assert train(pyconfig.initialize(config, dry_run=True))["parameters"] == 405_853_388_800
    assert not os.listdir(tmp_path)


def stop_after(step, number, keys):
    line = command_line("train", "base.yml", **keys)
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT
    ) as process:
        for text in process.stdout:
            if text.startswith(f"completed step: {step},"):
                process.send_signal(number)
                break
        return process.communicate()[1], process.returncode


@pytest.mark.slow
def test_signals_save_first_and_after_any_of_them_the_same_command_resumes_exactly(keys, tmp_path):
    keys |= {"steps": 1500, "checkpoint_period": 50, **QUICK_TO_TRACE}
    folder, step = tmp_path / "run", 3
    for number in (signal.SIGINT, signal.SIGTERM):
        errors, status = stop_after(step, number, keys)
        assert status == 128 + number and "Traceback" not in errors
        assert saved_steps(folder)[-1] == losses(folder)[-1][0] >= step
        step = saved_steps(folder)[-1] + 3
    for past_a_save in (0, 1, 20):  # as one begins, in its midst, and later
        step = (step // 50 + 1) * 50 + past_a_save
        assert stop_after(step, signal.SIGKILL, keys)[1] == -signal.SIGKILL
    steps = saved_steps(folder)[-1] + 30
    run(keys, steps=steps)
    run(keys, steps=steps, run_name="whole", checkpoint_period=10000)
    assert losses(folder) == losses(tmp_path / "whole")


@pytest.mark.slow
def test_a_save_that_finds_no_room_fails_the_run_and_damages_nothing(keys, tmp_path):
    keys |= {"jax_cache_dir": "", "enable_tensorboard": False, **QUICK_TO_TRACE}
    command("train", "base.yml", steps=2, **keys)
    done = subprocess.run(
        ["bash", "-c", 'ulimit -f 20 && exec "$@"', "-", *command_line("train", "base.yml", steps=4, **keys)],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert done.returncode == 1 and "Could not save a checkpoint" in done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert saved_steps(tmp_path / "run") == [0, 1]
    run(keys, steps=4)
    assert [step for step, _ in losses(tmp_path / "run")] == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_first_command_of_the_readme_learns_from_the_built_in_corpus(tmp_path):
    train(
        pyconfig.initialize(
            ["test", "base.yml", "tiny=true", "steps=100", f"base_output_directory={tmp_path}"]
        )
    )
    (folder,) = tmp_path.iterdir()
    assert losses(folder)[-1][1] < 0.75 * losses(folder)[0][1]


@pytest.mark.gpu
@pytest.mark.parametrize("model_name", ["llama2-7b", "gpt-oss-20b"])
def test_a_gpu_gives_the_losses_of_the_cpu(keys, tmp_path, monkeypatch, model_name):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for hardware in ("cpu", "gpu"):
        changes = {"run_name": hardware, "hardware": hardware, "steps": 10, "model_name": model_name}
        command("train", "base.yml", **keys | changes)
    on_gpu, on_cpu = ([loss for _, loss in losses(tmp_path / name)] for name in ("gpu", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.02)
