"""Paths, model folders and atomic writes."""
