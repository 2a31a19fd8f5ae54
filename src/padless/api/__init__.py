"""The stages wired together: one function for each command that needs a model."""

from padless.cli.inspecting import inspect
from padless.cli.tools import evaluate, generator, verify
from padless.training.exporting import export
from padless.training.results import result_of
from padless.training.trainer import Run, train

__all__ = ["Run", "evaluate", "export", "generator", "inspect", "result_of", "train", "verify"]
