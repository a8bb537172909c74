base_config: wan2.1-14b-bf16.yml

quantization: nanoo_fp8
