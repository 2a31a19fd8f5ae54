"""Planned pieces to tensors."""
