"""The loss that a model computes when it is given labels, which padless has to match or refuse."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from padless.errors import UserError
from padless.models.balance import balance_coefficient, router_inputs

_TOLERANCE = 1e-5


@torch.no_grad()
def check_own_loss(model: PreTrainedModel, name: str, ids: Tensor) -> None:
    """Refuse a model whose loss on `ids`, [1, tokens], is more than cross-entropy and a balance loss."""
    coefficient = balance_coefficient(model)
    inputs = router_inputs(model, wanted=True) if coefficient else {}
    try:
        output = model(input_ids=ids, labels=ids, use_cache=False, **inputs)
    except Exception:  # It has no loss of its own on text alone.
        return
    if getattr(output, "loss", None) is None or getattr(output, "logits", None) is None:
        return
    loss = float(output.loss - coefficient * (getattr(output, "aux_loss", None) or 0))
    logits = output.logits[0].float()
    shifted = F.cross_entropy(logits[:-1], ids[0, 1:])
    unshifted = F.cross_entropy(logits, ids[0])
    if any(math.isclose(loss, plain.item(), rel_tol=_TOLERANCE) for plain in (shifted, unshifted)):
        return
    settings = vars(model.config.get_text_config())
    coefficients = [key for key, value in settings.items() if "loss" in key and isinstance(value, float) and value]
    remedy = "Train it on its own loss, without padless"
    if coefficients:
        remedy = f"Set {' and '.join(coefficients)} to 0 in its config"
    raise UserError(f"{name}: its own loss is not the cross-entropy that padless would train on. {remedy}.")


@torch.no_grad()
def hf_balance_loss(model: PreTrainedModel, name: str, ids: Tensor) -> float | None:
    """Return the model's own balance loss on `ids`, before its coefficient. None if it computes none."""
    output = model(input_ids=ids, use_cache=False, **router_inputs(model, wanted=True))
    if isinstance(getattr(output, "aux_loss", None), Tensor):
        return output.aux_loss.item()
    is_from_config = bool(balance_coefficient(model))  # Then its own loss has no such term either.
    if not is_from_config and getattr(output, "router_logits", True):
        raise UserError(
            f"{name}: computes no balance loss of its own. Leave out --balance-loss or `balance`, or give TRL "
            "router_aux_loss_coef=0."
        )
    return None
