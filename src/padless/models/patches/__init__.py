"""Changes to a transformers model that let it run packed sequences."""
