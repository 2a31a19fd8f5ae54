"""The ranks of a run, and a model spread over them."""
