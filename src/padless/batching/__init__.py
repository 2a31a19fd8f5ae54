"""Planned sequences to tensors."""
