# Learn from a teacher's distribution over each next token. See docs/distillation.md.
#   maxtrain train distillation.yml model_name=qwen3-0.6b teacher_overrides.hf_model=Qwen/Qwen3-8B dataset_path=text.jsonl
base_config: base.yml

objective: distillation
per_device_batch_size: 2
learning_rate: 2.0e-4
