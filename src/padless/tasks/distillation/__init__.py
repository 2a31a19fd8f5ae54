"""Distillation: a causal model learns the next-token distribution of a teacher."""
