base_config: llama3.1-8b-bf16.yml

quantization: fp8
