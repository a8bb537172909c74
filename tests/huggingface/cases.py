"""Tiny models of every family and variant, as transformers' config classes take them.

No size is a power of two or equal to another, and every window is shorter than the sequence.
"""

FULL, SLIDING = "full_attention", "sliding_attention"
BATCH, LENGTH, VOCAB = 2, 23, 61
STEPS, RATE, BETAS, EPSILON, DECAY = 4, 3e-3, (0.9, 0.95), 1e-8, 0.1

_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 36,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 96,
    "rms_norm_eps": 3e-3,
}
_YARN = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 3.0, "original_max_position_embeddings": 32}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 0.7, "high_freq_factor": 3.0}
_LINEAR = {"rope_type": "linear", "rope_theta": 700.0, "factor": 2.5}
_PLAIN = {"rope_type": "default", "rope_theta": 50.0}
_PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.45}
_GEMMA = {"sliding_window": 5, "final_logit_softcapping": 2.5}
_GEMMA4 = _GEMMA | {"hidden_size_per_layer_input": 0, "global_head_dim": 14}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 11}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 10,
    "v_head_dim": 9,
    "n_routed_experts": 6,
}
_GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 5, "swiglu_limit": 1.2}

_VARIANTS = {
    "llama": ("llama", {"head_dim": None, "num_key_value_heads": None}),
    "llama-3.1-tied": ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rope_parameters": _LINEAR},
    ),
    "mistral": ("mistral", {"sliding_window": 5, "hidden_size": 35}),
    "ministral": ("ministral", {"sliding_window": 5, "layer_types": [FULL, SLIDING]}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "intermediate_size": 11, "sliding_window": 7}),
    "qwen3": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "attention_bias": True}
        | {"rope_parameters": _YARN | {"beta_fast": 3.0, "beta_slow": 0.4}},
    ),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"num_experts": 5, "norm_topk_prob": True}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        _EXPERTS
        | {"num_experts": 5, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": 5},
    ),
    "gemma2": (
        "gemma2",
        _GEMMA | {"num_hidden_layers": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 7}
        | {"rope_parameters": {FULL: _LINEAR, SLIDING: _PLAIN}},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_hidden_layers": 3}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 11}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"rope_parameters": {FULL: _PROPORTIONAL, SLIDING: _PLAIN}},
    ),
    "deepseek": (
        "deepseek_v2",
        _DEEPSEEK
        | {"num_hidden_layers": 3, "q_lora_rank": None, "first_k_dense_replace": 1}
        | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-groups": (
        "deepseek_v2",
        _DEEPSEEK
        | {"q_lora_rank": 15, "attention_bias": True, "mlp_bias": True, "routed_scaling_factor": 1.7}
        | {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
        | {"rope_parameters": _YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}, "n_shared_experts": 1},
    ),
    "gpt-oss": (
        "gpt_oss",
        _GPT_OSS | {"intermediate_size": 11, "rope_parameters": _YARN | {"truncate": False}},
    ),
}
CASES = {name: {"model_type": kind, **_BASE, **options} for name, (kind, options) in _VARIANTS.items()}

# Stored otherwise than as one float tensor per weight of a text model. Only their logits are compared.
STORED_OTHERWISE = {
    "gpt-oss-mxfp4": {
        "model_type": "gpt_oss",
        **_BASE,
        **_GPT_OSS,
        "hidden_size": 64,
        "intermediate_size": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": _BASE | _GEMMA | {"layer_types": [SLIDING, FULL]},
        "vision_config": {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
        | {"num_attention_heads": 1, "image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 4,
    },
    "gemma4-multimodal": {
        "model_type": "gemma4",
        "text_config": _BASE | _GEMMA4 | {"use_bidirectional_attention": "vision"},
        "vision_config": {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "head_dim": 4}
        | {"num_attention_heads": 1, "num_key_value_heads": 1, "patch_size": 2, "position_embedding_size": 4},
    },
}
ALL = CASES | STORED_OTHERWISE

# Each preset's parameters, as transformers counts them.
PARAMETERS = {
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "llama3.3-70b": 70_553_706_496,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "mixtral-8x22b": 140_630_071_296,
    "gemma2-2b": 2_614_636_800,
    "gemma2-9b": 9_242_164_736,
    "gemma2-27b": 27_227_718_144,
    "gemma3-4b": 3_880_099_328,
    "gemma3-12b": 11_765_788_416,
    "gemma3-27b": 27_009_002_240,
    "gemma4-26b": 25_233_141_760,
    "gemma4-31b": 30_697_345_280,
    "qwen3-0.6b": 596_049_920,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "deepseek2-16b": 15_706_484_224,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "grok1": 316_489_340_928,
}
