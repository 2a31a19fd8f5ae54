"""A first call of a model, on the shortest sequence that data may hold."""

import torch
from transformers import PreTrainedModel

from padless.errors import UserError, cause
from padless.models.layers import trial_inputs

SHORTEST = 2
_ORDINARY = 32


@torch.no_grad()
def try_out(model: PreTrainedModel, name: str) -> None:
    """Refuse a model that cannot take short sequences as it takes long ones. Any other failure is raised as it is."""
    modules = list(model.modules())
    try:
        model(**trial_inputs(model, SHORTEST))
    except Exception as error:  # A model may fail in any way.
        model(**trial_inputs(model, _ORDINARY))
        raise UserError(
            f"{name}: runs on {_ORDINARY} tokens but not on {SHORTEST} ({cause(error)}), so a short example would "
            "stop the run. Choose another model."
        ) from None
    if list(model.modules()) != modules:
        raise UserError(
            f"{name}: replaces its own layers when it meets a short sequence, and would train as another model from "
            "then on. Give its config the attention that it falls back to, such as attention_type=original_full."
        )
