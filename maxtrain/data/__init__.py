"""From the user's files to batches: sources, order, tokenizers, packing, and the loader that joins them."""
