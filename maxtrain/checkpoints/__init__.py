"""Weights on disk: our Orbax checkpoints, and Hugging Face folders."""
