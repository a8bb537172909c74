# A small FLUX on four pictures: short sequences, so the matrices are most of the work.
base_config: base.yml

model_name: flux-dev
base_emb_dim: 256
base_num_query_heads: 4
head_dim: 64
base_mlp_dim: 1024
base_num_decoder_layers: 2
num_single_layers: 4
rope_axes_dims: [8, 28, 28]
text_dim: 256
pooled_text_dim: 128
max_sequence_length: 64
resolution: 256
per_device_batch_size: 4

remat_policy: none
scan_layers: false
dataset_type: synthetic
enable_checkpointing: false
enable_tensorboard: false
steps: 8
