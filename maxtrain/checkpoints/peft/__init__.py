"""Reads and writes the adapter folders of Hugging Face's PEFT."""
