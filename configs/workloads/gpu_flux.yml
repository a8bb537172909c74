# A tenth of FLUX.1-dev's blocks at their real width, on pictures of 512 x 512, for one H100.
base_config: flux.yml

base_emb_dim: 3072
base_num_query_heads: 24
head_dim: 128
base_mlp_dim: 12288
rope_axes_dims: [16, 56, 56]
text_dim: 4096
pooled_text_dim: 768
max_sequence_length: 512
resolution: 512
per_device_batch_size: 8
steps: 16
