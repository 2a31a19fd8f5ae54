"""The stages wired together: one function for each command that needs a model."""

from padless.api.tools import evaluate, export, generator, verify
from padless.api.training import Run, train

__all__ = ["Run", "evaluate", "export", "generator", "train", "verify"]
