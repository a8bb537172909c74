decoder_block: "flux"
base_emb_dim: 3072
base_num_query_heads: 24
head_dim: 128
base_mlp_dim: 12288
base_num_decoder_layers: 19
num_single_layers: 38
rope_axes_dims: [16, 56, 56]
normalization_layer_epsilon: 1.0e-6
