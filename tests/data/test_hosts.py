"""Two real processes, joined over loopback, of which each reads a stream of its own."""

import os
import socket
import subprocess

import pytest

from tests.data.support import SMALL_MODEL, jsonl, write_jsonl
from tests.support import ROOT, command_line, read_metrics

pytestmark = pytest.mark.slow


def train_in_two_processes(**keys):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {
            "NNODES": "2",
            "JAX_COORDINATOR_IP": "127.0.0.1",
            "JAX_COORDINATOR_PORT": str(probe.getsockname()[1]),
        }
    line = command_line("train", "base.yml", tiny=True, hardware="cpu", **SMALL_MODEL | keys)
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = [
        subprocess.Popen(line, env=os.environ | job | {"NODE_RANK": rank}, **options) for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def test_damage_that_one_host_meets_stops_both_and_then_uneven_data_ends_on_both(tmp_path):
    documents = [[index] * 17 for index in range(11)]  # Each fills a row; one host gets six, the other five.
    path, held_out = tmp_path / "a.jsonl", write_jsonl(tmp_path / "b.jsonl", [[1] * 8] * 10)
    keys = {
        "dataset_path": path,
        "data_streams": 2,
        "enable_data_shuffling": False,
        "per_device_batch_size": 1,
    }
    keys |= {"base_output_directory": tmp_path, "run_name": "run", "enable_tensorboard": False}
    keys |= {"eval_interval": 3, "eval_dataset_path": held_out, "eval_per_device_batch_size": 2}

    path.write_text(jsonl(documents[:7]) + "{\n" + jsonl(documents[8:]))
    statuses, outputs = train_in_two_processes(**keys)
    assert statuses == [1, 1] and all("a.jsonl, line 8: broken" in output for output in outputs), outputs

    write_jsonl(path, documents)
    statuses, outputs = train_in_two_processes(**keys)
    assert statuses == [0, 0] and "resuming after step 2" in outputs[0], outputs
    assert "The data ended after" in outputs[0]
    rows = read_metrics(tmp_path / "run")
    assert sum(row["learning/total_weights"] for row in rows) == 11 * 16
    assert [row["eval/total_weights"] for row in rows if "eval/total_weights" in row] == [70, 70]
