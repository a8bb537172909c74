base_config: flux-dev-bf16.yml

quantization: nanoo_fp8
