"""Local and remote paths, model folders, atomic writes and locks."""
