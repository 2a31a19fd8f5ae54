"""Another tool's configuration to ours."""
