"""The parts of the `benchmark` command. None imports JAX: every run gets a process of its own."""
