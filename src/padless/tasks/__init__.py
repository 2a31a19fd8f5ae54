"""A task's network and losses."""
