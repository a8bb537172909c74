"""MaxText's keys that `base.yml` does not list, and what becomes of each."""

from typing import Any

from maxtrain.api import Key

# Accepted with any value of the right type, and listed in one line at start-up.
NO_EFFECT: dict[str, Any] = {
    # Cloud telemetry.
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "enable_checkpoint_cloud_logger": False,
    "upload_all_profiler_results": False,
    # Switches between implementations that give the same numbers.
    "pure_nnx_decoder": False,
    "shardy": True,
    "param_scan_axis": 0,
    "use_iota_embed": False,
    "override_model_config": False,
    "sharding_tolerance": 0.0,
    "moe_dispatch_no_expert_sharding": False,
    "num_vocab_tiling": 1,
    "grain_worker_count": 0,
    "skip_jax_distributed_system": False,  # refused at start-up if the job has several processes
}

# Not built, so accepted at these values only. An axis may also be -1, if that comes to 1.
NEUTRAL_ONLY: dict[str, Any] = {
    **{
        f"{network}_{axis}_parallelism": 1
        for network in ("ici", "dcn")
        for axis in ("pipeline", "sequence", "tensor_sequence")
    },
    "optimizer_memory_host_offload": False,
    "checkpoint_is_quantized": False,
    "distill_beta": 0.0,
    "distill_beta_end": 0.0,
    "distill_beta_schedule": "constant",
    "offline_data_dir": "",
    "rl.use_agentic_rollout": False,
    "dataset_processor_path": "",
}
# What to do instead, for some of those.
ADVICE = {
    "dataset_processor_path": "Use data_template_path, or a data_format of your own: see docs/grpo.md.",
}

# Other names for our keys.
ALIASES = {
    "grain_train_files": "dataset_path",
    "grain_eval_files": "eval_dataset_path",
    "hf_eval_split": "eval_split",
    "hf_lora_adapter_path": "lora.lora_restore_path",
}


# These name code that rewrites each record. They are accepted only when empty.
FORMATTING_KEYS = ("formatting_func_path", "formatting_func_kwargs")


def foreign_key(name: str) -> Key:
    """One of `NO_EFFECT` or `NEUTRAL_ONLY`."""
    if name.endswith("_parallelism"):
        return Key(name, NEUTRAL_ONLY[name], above=0, also=-1)
    if name in NEUTRAL_ONLY:
        return Key(name, NEUTRAL_ONLY[name])
    return Key(name, NO_EFFECT[name], at_least=1 if name == "num_vocab_tiling" else 0)
