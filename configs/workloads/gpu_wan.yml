# Four blocks of WAN 1.3B on one clip of 32,760 tokens, for one H100: attention is most of the work.
base_config: wan.yml

base_emb_dim: 1536
base_num_query_heads: 12
head_dim: 128
base_mlp_dim: 8960
text_dim: 4096
max_sequence_length: 512
height: 480
width: 832
num_frames: 81
steps: 16
