"""Getting between a transformers model's body and its head, for any architecture.

The model's own `forward` always runs, with the head's swapped for the length of one call. That shows what enters the
head, whatever precedes it, and what the model does to the head's output, whatever its config calls that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from padless.models.adapters import hf_lm_head
from padless.models.layers import trial_inputs
from padless.nn.head import LogitRule

# Powers of two, which a scale multiplies without rounding.
_TINY = 2.0**-20
_HUGE = 2.0**30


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


def logits_of(output: ModelOutput) -> Tensor:
    """Return a model output's logits. They are not its first item where it holds a balance loss."""
    return output.logits if hasattr(output, "logits") else output[0]


def capture_hidden_states(model: PreTrainedModel, inputs: dict[str, Any]) -> tuple[Tensor, ModelOutput]:
    """Return what enters the head, [rows, tokens, hidden], and the model's output, which holds no logit."""
    vocab_size = hf_lm_head(model).out_features
    head_inputs = []

    def record(hidden: Tensor) -> Tensor:
        head_inputs.append(hidden)
        return hidden.new_empty(len(hidden), 0, vocab_size)

    with forward_replaced(model.get_output_embeddings(), record):
        output = model(**inputs)
    (hidden,) = head_inputs
    return hidden, output


@torch.enable_grad()
def logit_rule(model: PreTrainedModel) -> LogitRule | None:
    """Return the model's measured scale and cap, or None if its head is not a linear layer and those two alone."""
    head = hf_lm_head(model)
    if type(head) is not nn.Linear:
        return None
    # Three tokens' head output: where a cap has no effect, where it is reached, and in between.
    head_output = torch.linspace(-64, 64, head.out_features, device=model.device).repeat(1, 3, 1)
    head_output[0, 0] = _TINY
    head_output[0, 1] = _HUGE
    with forward_replaced(model.get_output_embeddings(), lambda _: head_output.clone()):
        logits = logits_of(model(**trial_inputs(model, 3)))
    # Logits that have a gradient got a bias of the model's own, which may be 0 as yet.
    if logits.shape != head_output.shape or logits.requires_grad:
        return None
    offset = getattr(model, "final_logits_bias", None)
    if offset is not None and offset.any():
        return LogitRule(is_offset=True) if torch.equal(head_output + offset, logits) else None
    scale = logits[0, 0, 0].item() / _TINY
    largest = logits[0, 1, 0].item()
    rule = LogitRule(scale, cap=largest if largest < scale * _HUGE / 2 else None)
    return rule if scale > 0 and torch.allclose(rule.apply_(head_output), logits, rtol=1e-5, atol=1e-5) else None
