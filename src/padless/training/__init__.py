"""The loop, and the folder that it fills."""
