base_config: gemma2-9b-bf16.yml

quantization: nanoo_fp8
