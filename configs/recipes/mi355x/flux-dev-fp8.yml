base_config: flux-dev-bf16.yml

quantization: fp8
