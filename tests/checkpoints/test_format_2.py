"""`format_2` is a run folder that holds an adapter without its base, a fresh one. It is never written again.

Its config.yml trained for six steps in one go, which gave `LOSSES`; the folder holds the first three.
"""

import shutil
from pathlib import Path

import pytest

from maxtrain import pyconfig
from maxtrain.errors import CheckpointError
from maxtrain.train import train
from tests.support import read_metrics

STORED = Path(__file__).with_name("format_2")
LOSSES = [5.927753, 5.695365, 5.797061, 5.929693, 5.968777, 5.717902]


def test_a_stored_adapter_resumes_on_the_base_that_it_began_with_and_on_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    line = ["test", "run/config.yml", "steps=6"]
    with pytest.raises(
        CheckpointError, match=r"has changed. It was trained on the draws of init_weights_seed=3"
    ):
        train(pyconfig.initialize(line, init_weights_seed=4))
    train(pyconfig.initialize(line))
    assert [row["learning/loss"] for row in read_metrics("run")] == pytest.approx(LOSSES, abs=1e-4)
