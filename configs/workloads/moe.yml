# A Mixtral with many narrow experts. No token is dropped.
base_config: dense.yml

decoder_block: mixtral
num_experts: 32
num_experts_per_tok: 4
base_moe_mlp_dim: 256
vocab_size: 8192
