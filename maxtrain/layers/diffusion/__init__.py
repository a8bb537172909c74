"""The blocks of diffusion transformers, and the parts that they share."""
