"""One typed, frozen tree of options for YAML, flags and Python."""
