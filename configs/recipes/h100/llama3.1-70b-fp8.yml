base_config: llama3.1-70b-bf16.yml

quantization: fp8
