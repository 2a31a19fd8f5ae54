"""Loading, probing, patching and saving transformers models."""
