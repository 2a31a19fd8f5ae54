"""Optimizers, schedules and the loss scale."""
