# A dense Llama with a large vocabulary: the output head and the loss are over half of the work.
base_config: base.yml

base_emb_dim: 512
base_num_query_heads: 8
base_num_kv_heads: 4
head_dim: 64
base_mlp_dim: 1536
base_num_decoder_layers: 4
vocab_size: 32000
max_target_length: 512
per_device_batch_size: 4

remat_policy: none
scan_layers: false
dataset_type: synthetic
enable_checkpointing: false
enable_tensorboard: false
steps: 8
