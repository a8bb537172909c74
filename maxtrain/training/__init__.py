"""The training step and loop, evaluation, and what they write."""
