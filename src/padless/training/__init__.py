"""The loop, its ranks and checkpoints, and the folder that it fills."""
