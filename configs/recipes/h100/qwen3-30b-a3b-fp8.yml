base_config: qwen3-30b-a3b-bf16.yml

quantization: fp8
