"""Configs and command lines of the kind that MaxText's users bring."""

import pytest
import yaml

from maxtrain import pyconfig
from tests.support import command, read_metrics

LAUNCHER_FILE = {
    "base_config": "base.yml",
    "model_name": "mixtral-8x7b",
    "override_model_config": True,
    "hardware": "gpu",
    "steps": 30,
    "enable_checkpointing": False,
    "profiler": "",
    # Keys of features that are off name things that do not exist here.
    "dataset_type": "synthetic",
    "hf_path": "someone/corpus",
    "hf_train_files": "",
    "tokenizer_path": "assets/absent.model",
    "kv_quant_dtype": "int8",
    "max_segments_per_seq": 16,
    "attention": "cudnn_flash_te",
    "remat_policy": "minimal_flash",
    "weight_dtype": "bfloat16",
    "quantization": "nanoo_fp8",
    "sparse_matmul": False,
    "megablox": False,
    "capacity_factor": 1,
    "shardy": False,
    "param_scan_axis": 1,
    "optimizer_memory_host_offload": False,
    "dcn_pipeline_parallelism": 1,
    "ici_fsdp_parallelism": 1,
    "ici_expert_parallelism": -1,
    "per_device_batch_size": 6,
}


@pytest.fixture
def launcher_file(tmp_path):
    (tmp_path / "run.yml").write_text(yaml.safe_dump(LAUNCHER_FILE))
    return tmp_path / "run.yml"


def test_a_file_written_for_gpus_resolves_on_a_laptop_and_lists_its_idle_keys(launcher_file):
    config, notices = pyconfig.resolve(["test", launcher_file, "tiny=true", "hardware=cpu", "cpu_devices=8"])
    assert config.num_experts % 8 == 0 and config.quantization == "nanoo_fp8"
    assert any("no effect here" in notice and "param_scan_axis" in notice for notice in notices)


@pytest.mark.slow
def test_it_trains_on_32_virtual_devices_as_four_nodes(launcher_file, tmp_path):
    laptop = {"tiny": True, "hardware": "cpu", "cpu_devices": 32, "jax_cache_dir": "", "steps": 2}
    small = {"per_device_batch_size": 1, "max_target_length": 16, "vocab_size": 128}
    nodes = {"dcn_fsdp_parallelism": 4, "dcn_data_parallelism": 1}
    done = command(
        "train", launcher_file, **laptop | small | nodes, base_output_directory=tmp_path, run_name="run"
    )
    assert "32 cpu devices: fsdp 4 x expert 8" in done.stdout
    first, second = (row["learning/loss"] for row in read_metrics(tmp_path / "run"))
    assert 4.5 < first < 6 and second != first  # ln 128 is 4.85
