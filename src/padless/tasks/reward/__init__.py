"""Reward models: one score for a sequence, learnt from pairs."""
