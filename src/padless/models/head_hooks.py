"""Getting between a stock model's body and its head, for any architecture.

The model's own `forward` always runs, with the head's swapped for the length of one call. That shows what enters the
head, whatever precedes it, and what the model does to the head's output, whatever its config calls that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from padless.models.adapters import hf_lm_head
from padless.models.layers import trial_inputs
from padless.nn.head import LogitRule


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Swap a module's `forward`, and put back what was there, which may be another library's."""
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before is not None:
            module.forward = before


def logits_of(output: Any) -> Tensor:
    """Return a stock output's logits. They are not its first item where it holds a balance loss."""
    return output.logits if hasattr(output, "logits") else output[0]


def capture_hidden_states(model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """Return what enters the head, [rows, tokens, hidden], and the model's output, which holds no logit."""
    seen, vocabulary = [], hf_lm_head(model).out_features

    def record(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden.new_empty(len(hidden), 0, vocabulary)

    with forward_replaced(model.get_output_embeddings(), record):
        output = model(**inputs)
    (hidden,) = seen
    return hidden, output


@torch.enable_grad()
def logit_rule(model: Any) -> LogitRule | None:
    """Measure the model's scale and cap. None if its head is not a linear layer followed by those two alone."""
    if type(head := hf_lm_head(model)) is not nn.Linear:
        return None
    # Where a cap has no effect, where it is reached, and in between. Powers of two give the scale without rounding.
    known = torch.linspace(-64, 64, head.out_features, device=model.device).repeat(1, 3, 1)
    known[0, 0], known[0, 1] = 2.0**-20, 2.0**30
    with forward_replaced(model.get_output_embeddings(), lambda _: known.clone()):
        logits = logits_of(model(**trial_inputs(model, 3)))
    if logits.shape != known.shape or logits.requires_grad:  # Some add a bias of their own, which may be 0 as yet.
        return None
    if (offset := getattr(model, "final_logits_bias", None)) is not None and offset.any():
        return LogitRule(is_offset=True) if torch.equal(known + offset, logits) else None
    scale, largest = logits[0, 0, 0].item() * 2**20, logits[0, 1, 0].item()
    rule = LogitRule(scale, largest if largest < scale * 2**29 else None)
    return rule if scale > 0 and torch.allclose(rule.apply_(known), logits, rtol=1e-5, atol=1e-5) else None
