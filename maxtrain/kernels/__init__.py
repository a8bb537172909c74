"""Attention and grouped-matmul back ends, and the choice between them."""
