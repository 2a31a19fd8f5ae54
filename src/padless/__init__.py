"""Train transformers on your own files with no padding, no leakage and no lost token."""

import importlib
from typing import TYPE_CHECKING, Any

from padless.errors import RecordError, UserError
from padless.public import prepare, train
from padless.version import __version__

if TYPE_CHECKING:
    from padless.batching.micro_batch import MicroBatch
    from padless.integrations.hf_trainer import attach
    from padless.integrations.loader import Loader, Source
    from padless.integrations.logprobs import logprobs
    from padless.integrations.stream import Stream
    from padless.integrations.wrapping import wrap
    from padless.models.packed import PackedModel
    from padless.planning.packing import pack
    from padless.tasks.causal.data import CausalData
    from padless.tasks.group_data import GroupData
    from padless.tasks.task import Task
    from padless.training.callbacks import Callback
    from padless.training.trainer import Trainer

__all__ = [
    "Callback",
    "CausalData",
    "GroupData",
    "Loader",
    "MicroBatch",
    "PackedModel",
    "RecordError",
    "Source",
    "Stream",
    "Task",
    "Trainer",
    "UserError",
    "__version__",
    "attach",
    "logprobs",
    "pack",
    "prepare",
    "train",
    "wrap",
]

_MODULES = {
    "Callback": "training.callbacks",
    "CausalData": "tasks.causal.data",
    "GroupData": "tasks.group_data",
    "Loader": "integrations.loader",
    "MicroBatch": "batching.micro_batch",
    "PackedModel": "models.packed",
    "Source": "integrations.loader",
    "Stream": "integrations.stream",
    "Task": "tasks.task",
    "Trainer": "training.trainer",
    "attach": "integrations.hf_trainer",
    "logprobs": "integrations.logprobs",
    "pack": "planning.packing",
    "wrap": "integrations.wrapping",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import each name on first use, so that importing padless loads neither NumPy nor torch."""
        if name not in _MODULES:
            raise AttributeError(f"module 'padless' has no attribute {name!r}")
        return getattr(importlib.import_module(f"padless.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
