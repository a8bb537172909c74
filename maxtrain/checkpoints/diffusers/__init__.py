"""The folders and LoRA files of diffusers."""
