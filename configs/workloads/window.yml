# A long sequence and a short sliding window: nearly all of the attention matrix is masked.
base_config: dense.yml

base_emb_dim: 256
base_num_query_heads: 4
base_num_kv_heads: 2
base_mlp_dim: 1024
vocab_size: 8192
max_target_length: 4096
per_device_batch_size: 1
attention_type: local_sliding
sliding_window_size: 256
