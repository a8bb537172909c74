"""From a config to a model: the families, the transformer and its cost."""
