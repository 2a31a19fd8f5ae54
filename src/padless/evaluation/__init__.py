"""Scores of a network, and generation."""
