# GRPO: sample several completions of each prompt, reward them, and make the better ones more likely.
# maxtrain train rl.yml hf_model=MODEL dataset_path=PROMPTS batch_size=8 rl.num_generations=8 num_batches=100
# The rl.* keys, the batch and the rewards have their defaults in base.yml. docs/grpo.md explains them.
objective: grpo

learning_rate: 3.0e-6
adam_b2: 0.99
gradient_clipping_threshold: 0.1

max_prefill_predict_length: 256
max_target_length: 1024
decode_sampling_strategy: composite
decode_sampling_temperature: 0.9
decode_sampling_top_k: 50
decode_sampling_nucleus_p: 1.0

skip_padding: false  # It would compile the step again whenever the completions come to a new size.
data_shuffle_seed: 42
log_period: 20
