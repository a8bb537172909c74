base_config: mixtral-8x7b-bf16.yml

quantization: nanoo_fp8
