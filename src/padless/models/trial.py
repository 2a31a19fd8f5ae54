"""First calls of a model, on short sequences, which show what it cannot do."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from padless.config.options import Precision
from padless.errors import UserError, cause
from padless.models.layers import MATRIX_PRODUCTS, trial_inputs
from padless.models.packed import autocast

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


def changes_products_in_place(model: PreTrainedModel, precision: Precision) -> bool:
    """Return whether training overwrites a matrix product. Kept by selective checkpointing, it would change twice.

    torch's own check does not see that of a linear layer, whose output is a view that counts its changes apart.
    """
    with _ProductWatch() as watch, autocast(model.device, precision), torch.random.fork_rng(devices=[]):
        model.train()(**trial_inputs(model, SHORTEST))
    model.eval()
    return watch.saw_change


class _ProductWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.saw_change = False
        self._products: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, operator: Any, _types: object, arguments: Any = (), keywords: Any = None) -> Any:
        if operator._schema.is_mutable and isinstance(arguments[0], torch.Tensor):
            self.saw_change |= arguments[0].untyped_storage() in self._products
        result = operator(*arguments, **(keywords or {}))
        if operator in MATRIX_PRODUCTS:
            self._products.add(result.untyped_storage())
        return result
