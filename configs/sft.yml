# Supervised fine-tuning on conversations. See docs/sft.md.
#   maxtrain train sft.yml hf_model=HuggingFaceTB/SmolLM2-135M-Instruct dataset_path=chats.jsonl
base_config: base.yml

use_sft: true
sft_train_on_completion_only: true
packing: true
learning_rate: 2.0e-5
