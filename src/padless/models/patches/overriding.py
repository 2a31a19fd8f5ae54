"""How a patch gets between a module and its own `forward`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any

from torch import nn

Override = Callable[..., Any]  # Takes the module, its own `forward`, and then the call's arguments.


class _Overridden(partial[Any]):
    """A module's `forward`, which keeps its signature, and can be copied and pickled with the module."""


def override_forward(modules: Iterable[nn.Module], override: Override) -> Callable[[], None] | None:
    """Send each module's calls through `override`, unless they go there already. Return what undoes that."""
    before = {module: vars(module).get("forward") for module in modules if not _is_overridden(module, override)}
    for module in before:
        overridden = _Overridden(override, module, module.forward)
        module.forward = update_wrapper(overridden, module.forward, updated=())

    def undo() -> None:
        for module, forward in before.items():
            del module.forward
            if forward is not None:  # Another patch's, or another library's.
                module.forward = forward

    return undo if before else None


def _is_overridden(module: nn.Module, override: Override) -> bool:
    forward = vars(module).get("forward")
    while forward is not None and getattr(forward, "func", None) is not override:
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None


def call_by_group(
    forward: Callable[..., Any],
    for_each_group: Callable[[Any], list[Any]],
    arguments: Sequence[object],
    keywords: Mapping[str, object],
) -> list[Any]:
    """Return the result of a call on each group. `for_each_group` gives the values that take an argument's place."""
    values = [for_each_group(value) for value in (*arguments, *keywords.values())]
    count = len(arguments)
    return [forward(*own[:count], **dict(zip(keywords, own[count:], strict=True))) for own in zip(*values, strict=True)]


def has_overrides(model: nn.Module) -> bool:
    """Return whether a patch calls some module of the model on other inputs than the flat tokens."""
    return any(isinstance(vars(module).get("forward"), _Overridden) for module in model.modules())
