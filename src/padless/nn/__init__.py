"""Attention that stays inside each sequence, the chunked vocabulary head, and dropout."""
