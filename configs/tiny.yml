# What `tiny=true` sets. Sizes that depend on the architecture (depth, experts, window,
# latent ranks, vocabulary) are chosen in maxtrain/config/tiny.py.
base_emb_dim: 128
base_num_query_heads: 4
base_num_kv_heads: 2
head_dim: 32
base_mlp_dim: 384
vocab_size: 2048

steps: 400
per_device_batch_size: 8
eval_per_device_batch_size: 0
max_target_length: 128
learning_rate: 4.0e-3

max_prefill_predict_length: 32
inference_microbenchmark_prefill_lengths: "16,32"
