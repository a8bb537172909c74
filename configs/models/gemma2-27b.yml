decoder_block: gemma2
base_num_decoder_layers: 46
base_emb_dim: 4608
base_num_query_heads: 32
base_num_kv_heads: 16
head_dim: 128
base_mlp_dim: 36864
vocab_size: 256128
logits_via_embedding: true
sliding_window_size: 4096
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 10000
max_position_embeddings: 8192
mlp_activations: [gelu, linear]
attn_logits_soft_cap: 50
final_logits_soft_cap: 30
query_pre_attn_scalar: 144
