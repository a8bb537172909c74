base_config: wan2.1-1.3b-bf16.yml

quantization: nanoo_fp8
