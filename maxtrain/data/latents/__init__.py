"""Encoded pictures and clips with their captions: what a diffusion model trains on."""
