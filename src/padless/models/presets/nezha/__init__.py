"""NEZHA, whose code is copied into every folder that it is saved in."""
