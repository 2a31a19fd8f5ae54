"""Packed against alone."""
