"""Flags to a config, one call, print."""
