"""What surrounds a diffusion transformer: the encoders of pixels and text, and the samplers."""
