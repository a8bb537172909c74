# The Mixtral shape that AMD's Primus trains under this name. It does not match xAI's weights.
decoder_block: mixtral
base_num_decoder_layers: 64
base_emb_dim: 6144
base_num_query_heads: 48
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 32768
num_experts: 8
num_experts_per_tok: 2
base_moe_mlp_dim: 32768
vocab_size: 131072
normalization_layer_epsilon: 1.0e-5
rope_max_timescale: 1000000
max_position_embeddings: 8192
