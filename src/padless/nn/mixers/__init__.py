"""Causal convolutions and scans on flat tokens, computed by the model's own kernels."""
