"""Packed attention for some calls of a model that its owner also calls in the usual way."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedConfig

from padless.nn.attention.hook import PACKED_ATTENTION


class AttentionSwitch:
    """Sets a model's configs to packed attention for the length of a call. Between calls they are as they were."""

    def __init__(self, model: nn.Module, layers: nn.ModuleList) -> None:
        self._configs = _configs_in(model)
        self._originals: list[str | None] = []
        self._switched_by: nn.Module | None = None
        # Activations are recomputed after the call has ended. These hooks act only on calls with attention metadata.
        attentions = [module for module in layers.modules() if type(module).__name__.endswith("Attention")]
        for module in (*layers, *attentions):
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave, always_call=True)

    @staticmethod
    def of(model: nn.Module, layers: nn.ModuleList) -> "AttentionSwitch":
        """Return the model's switch, which is made on first use."""
        hooks = layers[0]._forward_pre_hooks.values() if layers else ()
        for hook in hooks:
            owner = getattr(hook, "__self__", None)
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

    def _enter(self, module: nn.Module, _args: object, kwargs: dict[str, object]) -> None:
        if "attention_metadata" in kwargs and not self._originals:
            self._switch()
            self._switched_by = module

    def _leave(self, module: nn.Module, _args: object, _output: object) -> None:
        if module is self._switched_by:
            self._restore()

    def _switch(self) -> None:
        # The public property would also set each config's parts, which may have had attentions of their own.
        self._originals = self._originals or [config._attn_implementation for config in self._configs]
        for config in self._configs:
            config._attn_implementation_internal = PACKED_ATTENTION

    def _restore(self) -> None:
        for config, original in zip(self._configs, self._originals, strict=True):
            config._attn_implementation_internal = original
        self._originals = []
        self._switched_by = None


def _configs_in(model: nn.Module) -> list[PreTrainedConfig]:
    """Return each distinct config that a module of the model holds."""
    by_id = {}
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig):
            by_id[id(config)] = config
    return list(by_id.values())
