"""Attention that stays inside each piece, and its hook into transformers."""
