"""The parts of `pyconfig`: keys, files, values and checks. Nothing here imports JAX."""
