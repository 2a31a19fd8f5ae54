"""Train transformers on your own files with no padding, no leakage and no lost token."""

import importlib
from typing import TYPE_CHECKING, Any

from padless.errors import UserError
from padless.public import prepare, train
from padless.version import __version__

if TYPE_CHECKING:
    from padless.batching.stream import Stream
    from padless.integrations.hf_trainer import attach
    from padless.integrations.loader import Loader, Source
    from padless.integrations.wrapping import wrap
    from padless.planning.packing import pack

__all__ = ["Loader", "Source", "Stream", "UserError", "__version__", "attach", "pack", "prepare", "train", "wrap"]

_HOMES = {
    "attach": "integrations.hf_trainer",
    "wrap": "integrations.wrapping",
    **dict.fromkeys(("Loader", "Source"), "integrations.loader"),
    "Stream": "batching.stream",
    "pack": "planning.packing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """On first use, so that importing padless loads neither NumPy nor torch."""
        if name not in _HOMES:
            raise AttributeError(f"module 'padless' has no attribute {name!r}")
        return getattr(importlib.import_module(f"padless.{_HOMES[name]}"), name)
