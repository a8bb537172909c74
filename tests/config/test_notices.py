"""No key is accepted and ignored in silence."""

import re

import pytest

from maxtrain import pyconfig
from maxtrain.config import maxtext
from maxtrain.config.schema import all_keys, describe_range, preset_names
from tests.config.support import notices, parse, refusal
from tests.support import ROOT

# From a user's report.
REAL_LINE = """run_name=logdir use_iota_embed=true scan_layers=True steps=15 per_device_batch_size=2
model_name=gemma2-9b remat_policy=minimal enable_checkpointing=false base_output_directory=OUT
dataset_path=TFDS_DIR dataset_type=tfds dataset_name=c4/en:3.1.0 eval_dataset_name=c4/en:3.1.0
attention=dot_product megablox=True sparse_matmul=True capacity_factor=-1.0 enable_goodput_recording=false
monitor_goodput=false enable_checkpoint_cloud_logger=false quantization=fp8 max_target_length=4096
hardware=gpu_multiprocess dcn_fsdp_parallelism=4 ici_fsdp_parallelism=8 ici_data_parallelism=1
dcn_data_parallelism=1 ici_tensor_parallelism=1 dcn_tensor_parallelism=1 metrics_file=metrics.txt"""


def test_every_key_is_read_by_more_than_the_checks():
    """As `config.key`, as a field of some settings, or by its name in a table."""
    checks = ("checks.py", "notices.py", "tiny.py", "maxtext.py")
    files = [file for file in (ROOT / "maxtrain").rglob("*.py") if file.name not in checks]
    source = "".join(file.read_text("utf-8") for file in files)
    read = set(re.findall(r'(?:\.|")(\w+)', source))
    names = [name.rpartition(".")[2] for name in all_keys() if not name.endswith("_parallelism")]
    assert [name for name in names if name not in read] == []


def test_every_number_in_base_yml_states_its_range():
    numbers = [key for key in all_keys().values() if type(key.default) in (int, float)]
    assert [key.name for key in numbers if not describe_range(key)] == [] and len(numbers) > 90


def test_maxtexts_keys_without_effect_are_type_checked_and_listed_in_one_line(caplog):
    assert pyconfig.to_dict(parse(**maxtext.NO_EFFECT | {"shardy": False})) == pyconfig.to_dict(parse())
    assert "must be true or false" in refusal("shardy=maybe")
    pyconfig.initialize(["test", "base.yml", *REAL_LINE.split()])
    assert caplog.messages == [
        "These MaxText keys have no effect here: use_iota_embed, enable_goodput_recording, monitor_goodput, "
        "enable_checkpoint_cloud_logger."
    ]


@pytest.mark.parametrize(
    ("setting", "off", "on"),
    [
        ("kv_lora_rank=8", "", "attention_type=mla"),
        ("sliding_window_size=8", "", "attention_type=local_sliding"),
        ("rope_factor=2", "", "rope_type=yarn"),
        ("base_moe_mlp_dim=8", "", "num_experts=4"),
        ("base_mlp_dim=8", "num_experts=4 base_moe_mlp_dim=4", "num_experts=4"),
        ("load_balance_loss_weight=0.1", "", "num_experts=4"),
        ("capacity_factor=1", "", "num_experts=4 sparse_matmul=false"),
        ("dataset_path=a", "dataset_type=synthetic", ""),
        ("dataset_path=a", "dataset_type=hf hf_path=b", "dataset_type=tfds"),
        ("tokenizer_path=a", "dataset_type=synthetic", "dataset_type=synthetic eval_dataset_path=b"),
        ("tokenizer_path=a", "tokenizer_type=bytes", ""),
        ("hf_path=a", "dataset_path=b", ""),
        ("hf_name=a", "", "hf_path=b"),
        ("hf_eval_files=a", "hf_path=b eval_dataset_path=c", "hf_path=b"),
        ("dataset_name=a", "", "dataset_path=b"),
        ("train_split=a", "", "hf_path=b"),
        ("max_segments_per_seq=2", "packing=false", ""),
        ("data_shuffle_seed=2", "enable_data_shuffling=false", ""),
        ("wsd_decay_style=cosine", "", "lr_schedule_type=wsd"),
        ("adam_weight_decay=0.5", "opt_type=sgd", "opt_type=muon"),
        ("muon_beta=0.5", "", "opt_type=muon"),
        ("dropout_rate=0.1", "enable_dropout=false", ""),
        ("checkpoint_period=5", "enable_checkpointing=false", ""),
        ("profiler_steps=2", "", "profiler=xplane"),
        ("compile_topology_num_slices=2", "", "compile_topology=v5e-8"),
        ("kv_quant_axis=dkv", "", "quantize_kvcache=true"),
        ("prompt=a", "prompts_file=b", ""),
    ],
)
def test_a_key_gets_a_notice_only_while_its_feature_is_off(setting, off, on):
    (notice,) = notices(setting, *off.split())
    assert re.fullmatch(f"These keys have no effect .+: {setting.partition('=')[0]}\\.", notice)
    assert notices(setting, *on.split()) == []


def test_of_two_keys_that_stand_in_for_each_other_only_one_is_idle():
    (notice,) = notices("num_experts=4", "base_mlp_dim=8", "base_moe_mlp_dim=8")
    assert notice.endswith(": base_mlp_dim.")


def test_a_default_restated_gets_no_notice_and_nor_does_any_preset():
    assert notices("muon_beta=0.95", "enable_checkpointing=false", "async_checkpointing=false") == []
    assert not any(notices(f"model_name={name}", "tiny=true") for name in preset_names())
