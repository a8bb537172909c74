# A TPU without fp8 units, such as v5p, emulates it: the same rounding, and no speed-up.
base_config: llama3.1-8b-bf16.yml

quantization: fp8
