"""Attention that stays inside each sequence, and its hook into transformers."""
