"""Decoding: the engine, sampling, text, and their benchmarks."""
