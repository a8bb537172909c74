# A small WAN on one clip of 1,200 tokens: attention is two fifths of the work.
base_config: base.yml

model_name: wan2.1-1.3b
base_emb_dim: 256
base_num_query_heads: 4
head_dim: 64
base_mlp_dim: 1024
base_num_decoder_layers: 4
text_dim: 256
max_sequence_length: 64
height: 192
width: 320
num_frames: 17
per_device_batch_size: 1

remat_policy: none
scan_layers: false
dataset_type: synthetic
enable_checkpointing: false
enable_tensorboard: false
steps: 8
