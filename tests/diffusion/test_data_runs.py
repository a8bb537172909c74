"""Whole runs on each kind of diffusion data."""

import numpy as np
import pytest

from maxtrain.data.latents.format import LatentFormat
from maxtrain.errors import ConfigError, DataError
from maxtrain.evaluate import evaluate
from maxtrain.models.registry import model_spec
from maxtrain.train import train
from tests.diffusion.data_support import (
    first_batch,
    flux,
    open_data,
    read_steps,
    wan,
    wan_record,
    write_pictures,
    write_records,
)
from tests.support import read_metrics, tiny


@pytest.mark.slow
def test_a_folder_of_two_shapes_trains_and_resumes_exactly(tmp_path, capsys):
    folder = write_pictures(tmp_path / "photos", [(16, 16), (30, 40), (20, 20), (16, 16)])
    keys = {
        "dataset_path": folder,
        "base_output_directory": tmp_path,
        "num_epoch": 2,
        "model_name": "wan2.1-1.3b",
    }
    keys |= {"num_frames": 1, "caption_dropout_rate": 0.3, "learning_rate_schedule_steps": 4}
    results = train(wan(**keys, run_name="whole"))
    assert (results["steps"], results["examples"]) == (4, 4)
    assert capsys.readouterr().out.count("compiled for examples of 12x20 ") == 1

    rows = read_metrics(results["run_folder"])
    spec = model_spec(wan(**keys))
    for row, tokens in zip(rows, [16, 16, 15, 16], strict=True):
        assert row["perf/per_device_tflops"] == pytest.approx(2 * 3 * spec.flops((tokens,)) / 1e12)

    train(wan(**keys, run_name="parts", steps=2))
    resumed = read_metrics(train(wan(**keys, run_name="parts"))["run_folder"])
    assert [row["learning/loss"] for row in resumed] == [row["learning/loss"] for row in rows]


@pytest.mark.slow
def test_records_are_evaluated_once_each_whatever_the_batch(tmp_path):
    records = [wan_record(seed, (1, 4, 6), length=7) | {"timesteps": 100 * seed} for seed in range(5)]
    path = write_records(tmp_path / "a.tfrec", records)
    keys = {"dataset_path": path, "base_output_directory": tmp_path}
    run = train(wan(**keys, eval_interval=100))["run_folder"]
    _, _, last = read_metrics(run)
    alone = evaluate(wan(**keys, load_parameters_path=run, per_device_batch_size=3))
    assert (alone["documents"], last["eval/documents"], last["learning/total_weights"]) == (5, 5, 1)
    assert alone["loss"] == pytest.approx(last["eval/avg_loss"], rel=1e-5)


def test_with_no_data_named_there_are_drawings_and_others_are_held_out():
    ((drawings, _),) = read_steps(open_data(wan()), 18)
    held_out = first_batch(wan(), 9)
    assert len({row.tobytes() for row in np.concatenate([drawings["latents"], held_out["latents"]])}) > 18
    assert len({row.tobytes() for row in drawings["text"]}) == 9


def test_an_own_feeds_rows_must_have_the_size_of_the_keys():
    format = LatentFormat(flux())
    latents = np.ones((2, 3, 1, 8, 8))
    assert format.complete({"latents": latents, "size": [[1, 8, 8], [0, 0, 0]]})["latents"] is latents
    with pytest.raises(DataError, match="one size"):
        format.complete({"latents": latents, "size": [[1, 8, 8], [1, 4, 8]]})
    with pytest.raises(DataError, match="Set height=8 width=16 num_frames=1"):
        format.complete({"latents": latents[:, :, :, :4]})


def test_text_does_not_repeat_without_end():
    with pytest.raises(ConfigError, match="num_epoch=-1 is for diffusion models"):
        tiny(num_epoch=-1)
