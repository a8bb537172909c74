"""`tiny=true`: a laptop-sized model with every feature of the full one."""

import contextlib
import math
from typing import Any

from ml_collections import FrozenConfigDict

from maxtrain.config import checks, files, values
from maxtrain.errors import DataError
from maxtrain.layers.layout import find_cycle
from maxtrain.models.registry import model_spec


def tiny_values(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """The layer that goes between the user's file (`below`) and the command line (`above`)."""
    path = files.BUNDLED / "tiny.yml"
    tiny = values.typed(files.read_file(path), str(path))
    full = FrozenConfigDict(values.merge(below, above))
    run = FrozenConfigDict(values.merge(below, tiny, above))

    def cap(**limits: int) -> None:
        tiny.update({name: min(full[name], limit) for name, limit in limits.items()})

    cap(first_num_dense_layers=1, sliding_window_size=max(1, min(16, run.max_target_length // 2)))
    checks.check_layers(full)
    layout = find_cycle(model_spec(full).layers)
    cycles = 2 * layout.period if layout.period <= 2 else layout.period
    dense_prefix_cut = full.first_num_dense_layers - tiny["first_num_dense_layers"]
    depth = layout.prefix + cycles if layout.period else layout.depth
    tiny["base_num_decoder_layers"] = max(2, depth - dense_prefix_cut)

    if full.global_head_dim:
        tiny["global_head_dim"] = 2 * tiny["head_dim"]
    if full.global_num_kv_heads:
        tiny.update(base_num_kv_heads=4, global_num_kv_heads=2)
    for name in {"base_num_kv_heads", "global_num_kv_heads"} & tiny.keys():
        tiny[name] = math.gcd(tiny[name], run.base_num_query_heads)
    if model_spec(full).layers[0].attention.latent:
        cap(q_lora_rank=48, kv_lora_rank=32, qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=32)
    if full.num_experts > 1:
        expert_devices = abs(full.ici_expert_parallelism * full.dcn_expert_parallelism)
        tiny.update(num_experts=math.lcm(8, expert_devices), base_moe_mlp_dim=128)
        cap(num_experts_per_tok=2)
        if full.n_routing_groups > 0:
            tiny.update(n_routing_groups=4, topk_routing_group=2)

    key = "inference_microbenchmark_prefill_lengths"
    longest = min(run.max_prefill_predict_length, run.max_target_length)
    tiny[key] = _up_to(longest, full[key]) or _up_to(longest, tiny[key]) or str(longest)
    if "vocab_size" not in above:
        tiny["vocab_size"] = max(tiny["vocab_size"], _tokenizer_size(full))
    return tiny


def _up_to(longest: int, lengths: str) -> str:
    return ",".join(n for n in lengths.split(",") if n.strip().isdigit() and int(n) <= longest)


def _tokenizer_size(config: FrozenConfigDict) -> int:
    """Rounded up so that meshes divide it; 0 if there is no tokenizer to cover."""
    if config.tokenizer_path and config.dataset_type != "synthetic":
        from maxtrain.data.tokenizers import load_tokenizer

        # Pre-tokenized data needs no tokenizer. If this run does, it meets the same error again.
        with contextlib.suppress(DataError):
            tokenizer = load_tokenizer(config.tokenizer_path, config.tokenizer_type, config.hf_access_token)
            return math.ceil(tokenizer.vocab_size / 128) * 128
    return 0
