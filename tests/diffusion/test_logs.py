"""A run from a file in MaxDiffusion's keys prints and records what its launchers parse."""

import re

import pytest
import yaml

from maxtrain.models.registry import model_spec
from maxtrain.train import train
from tests.config.support import parse, write
from tests.diffusion.test_maxdiffusion_keys import WAN
from tests.support import read_metrics

SMALL = (
    "base_emb_dim=16 base_num_query_heads=2 head_dim=8 base_mlp_dim=16 base_num_decoder_layers=1 text_dim=8"
)
STEP_LINE = r"^completed step: (\d+), seconds: \d+\.\d{3}, TFLOP/s/device: \d+\.\d{3}, loss: (\d+\.\d{3})$"


@pytest.mark.slow
def test_a_run_logs_every_step_as_maxdiffusion_does_and_its_weights_replace_the_files(tmp_path, capsys):
    file = write(tmp_path / "wan.yml", yaml.safe_dump(WAN))
    keys = {"max_train_steps": 2, "eval_every": 2, "eval_steps": 1, "timesteps_list": [500]}
    config = parse(file, "tiny=true", *SMALL.split(), output_dir=tmp_path, save_final_checkpoint=True, **keys)
    train(config)

    rows = read_metrics(tmp_path / "mine")
    lines = re.findall(STEP_LINE, capsys.readouterr().out, re.MULTILINE)
    assert lines == [(str(step), f"{rows[step]['learning/loss']:.3f}") for step in (0, 1)]
    assert rows[0].keys() >= {
        *("step", "run_name", "learning/current_learning_rate"),
        *("perf/step_time_seconds", "perf/per_device_tflops_per_sec"),
    }
    assert rows[0]["perf/per_device_tflops"] == pytest.approx(2 * 3 * model_spec(config).flops((48,)) / 1e12)
    assert rows[1]["learning/eval_loss"] == rows[1]["eval/avg_loss"]
    (events,) = (tmp_path / "mine" / "tensorboard").iterdir()
    assert b"learning/eval_loss" in events.read_bytes()

    for default in (file, "base_flux_dev.yml"):
        loaded = parse(default, load_parameters_path=tmp_path / "mine")
        assert (loaded.hf_model, model_spec(loaded)) == ("", model_spec(config))
