decoder_block: gemma3
base_num_decoder_layers: 62
base_emb_dim: 5376
base_num_query_heads: 32
base_num_kv_heads: 16
head_dim: 128
base_mlp_dim: 21504
vocab_size: 262144
logits_via_embedding: true
sliding_window_size: 1024
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 1000000
max_position_embeddings: 131072
mlp_activations: [gelu, linear]
local_rope_max_timescale: 10000
rope_linear_scaling_factor: 8
query_pre_attn_scalar: 168
