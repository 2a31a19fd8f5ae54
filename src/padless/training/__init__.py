"""The `Trainer` and its callbacks, how a run is resolved and set up, its checkpoints, and its folder."""
