# Learn from pairs of a chosen and a rejected reply. See docs/dpo.md.
#   maxtrain train dpo.yml hf_model=HuggingFaceTB/SmolLM2-135M-Instruct dataset_path=pairs.jsonl
base_config: base.yml

use_dpo: true
packing: false
per_device_batch_size: 2
max_target_length: 512
learning_rate: 5.0e-7
gradient_clipping_threshold: 10.0
