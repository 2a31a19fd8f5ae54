"""The stages wired together: one function for each command that needs a model."""

from padless.api.exporting import export
from padless.api.inspecting import inspect
from padless.api.results import result_of
from padless.api.tools import evaluate, generator, verify
from padless.api.training import Run, train

__all__ = ["Run", "evaluate", "export", "generator", "inspect", "result_of", "train", "verify"]
