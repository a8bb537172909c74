"""Diffusion transformers: their specs, and the models that those build."""
