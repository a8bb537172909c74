# A Mixtral with many narrow experts, for one H100. No token is dropped.
base_config: gpu_dense.yml

decoder_block: mixtral
base_emb_dim: 2048
base_num_query_heads: 16
base_num_kv_heads: 4
num_experts: 32
num_experts_per_tok: 4
base_moe_mlp_dim: 1536
