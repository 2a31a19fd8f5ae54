"""Bytes to records, each with its file and line."""
