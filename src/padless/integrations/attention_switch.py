"""Isolated attention for some calls of a model that its owner also calls in the usual way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from padless.nn.attention.hook import PACKED_ATTENTION


class AttentionSwitch:
    """Sets a model's configs to isolated attention for the length of a call. Between calls they are as they were."""

    def __init__(self, model: nn.Module, layers: nn.ModuleList) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list(
            {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values()
        )
        self._before: list[str | None] = []
        self._switched_by: nn.Module | None = None
        # Recomputed activations come after the call has ended. These hooks act only on calls that bring boundaries.
        attentions = [module for module in layers.modules() if type(module).__name__.endswith("Attention")]
        for module in (*layers, *attentions):
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave, always_call=True)

    @staticmethod
    def of(model: nn.Module, layers: nn.ModuleList) -> "AttentionSwitch":
        """Return the model's switch, which is made on first use."""
        hooks = (hook for layer in layers[:1] for hook in layer._forward_pre_hooks.values())
        for owner in (getattr(hook, "__self__", None) for hook in hooks):
            if isinstance(owner, AttentionSwitch):
                return owner
        return AttentionSwitch(model, layers)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        self._switch()
        try:
            yield
        finally:
            self._restore()

    def _enter(self, module: nn.Module, _arguments: Any, keywords: dict[str, Any]) -> None:
        if "attention_metadata" in keywords and not self._before:
            self._switch()
            self._switched_by = module

    def _leave(self, module: nn.Module, _arguments: Any, _output: Any) -> None:
        if module is self._switched_by:
            self._restore()

    def _switch(self) -> None:
        # The public property would also set each config's parts, which may have had attentions of their own.
        self._before = self._before or [config._attn_implementation for config in self._configs]
        for config in self._configs:
            config._attn_implementation_internal = PACKED_ATTENTION

    def _restore(self) -> None:
        for config, before in zip(self._configs, self._before, strict=True):
            config._attn_implementation_internal = before
        self._before = []
        self._switched_by = None
